"""The Service that leads to the routers, and the policies that close everything else."""

from chiasm_operator.names import (
    DASHBOARD_PORT,
    RAY_CLUSTER_LABEL,
    ROUTER_PORTS,
    TESTER_LABEL,
    Object,
    selector,
)
from chiasm_operator.spec import Spec

_KUBERAY = {
    "namespaceSelector": {},
    "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
}


def router_selector(name: str, active_cluster: str | None) -> dict[str, str]:
    """A new cluster's routers are ready before its models are, so only the active one counts."""
    return selector(name, "router") | {RAY_CLUSTER_LABEL: active_cluster or "none"}


def service_spec(name: str, spec: Spec, active_cluster: str | None) -> Object:
    ports = [
        ("grpc", spec.service.grpc_port, "https" if spec.tls else "kubernetes.io/h2c"),
        ("http", spec.service.http_port, "https" if spec.tls else "http"),
    ]
    return {
        "type": spec.service.type,
        "selector": router_selector(name, active_cluster),
        "ports": [
            {"name": n, "port": port, "targetPort": n, "protocol": "TCP", "appProtocol": protocol}
            for n, port, protocol in ports
        ],
    }


def policy_specs(name: str, spec: Spec) -> dict[str, Object]:
    """Keyed by what each opens."""

    def policy(role: str | None, rule: Object) -> Object:
        pods = {"matchLabels": selector(name, role)}
        return {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [rule]}

    def tcp(*ports: int) -> list[Object]:
        return [{"port": port, "protocol": "TCP"} for port in ports]

    to_routers = {"ports": tcp(*ROUTER_PORTS.values())}
    if clients := spec.network_policy.clients:
        to_routers["from"] = [*clients, {"podSelector": {"matchLabels": {TESTER_LABEL: name}}}]
    kuberay = spec.network_policy.kuberay or [_KUBERAY]
    return {
        "internal": policy(None, {"from": [{"podSelector": {"matchLabels": selector(name)}}]}),
        "head": policy("head", {"ports": tcp(DASHBOARD_PORT), "from": kuberay}),
        "router": policy("router", to_routers),
    }
