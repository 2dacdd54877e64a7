"""What KubeRay 1.7's controller does with a RayService, as far as these tests need it.

It follows `common/pod.go` and `rayservice_controller.go` in KubeRay's source.
"""

import copy
import itertools

NODE = "no-kubelet"
AGENT_PORT = 52365
# Reserved for examples. They are only ever stored: an EndpointSlice refuses a loopback address.
_POD_ADDRESSES = (f"192.0.2.{number}" for number in itertools.cycle(range(1, 255)))


def groups(cluster_spec):
    workers = {group["groupName"]: group for group in cluster_spec["workerGroupSpecs"]}
    return {"head": cluster_spec["headGroupSpec"]} | workers


def pod(cluster_spec, cluster, group_name, number=0, parameters=None):
    """`parameters` are further ones for `ray start`."""
    group, is_head = groups(cluster_spec)[group_name], group_name == "head"
    manifest = copy.deepcopy(group["template"])
    name, ray_group = f"{cluster}-{group_name}-{number}", "headgroup" if is_head else group_name
    manifest["metadata"]["name"] = name
    manifest["metadata"]["labels"] |= {
        "ray.io/cluster": cluster,
        "ray.io/group": ray_group,
        "ray.io/node-type": "head" if is_head else "worker",
    }
    spec = manifest["spec"]
    (container,) = spec["containers"]
    flags = [f"--{k}={v}" for k, v in (group["rayStartParams"] | (parameters or {})).items()]
    start = ["ray start", *(["--head", "--no-monitor"] if is_head else []), "--block", *flags]
    container["args"] = [f"{' '.join(container['command'])} && ulimit -n 65536; {' '.join(start)}"]
    container["command"] = ["/bin/bash", "-c", "--"]
    added = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": ray_group}
    if is_head:
        added["RAY_enable_autoscaler_v2"] = "true"
        security = cluster_spec["autoscalerOptions"].get("securityContext")
        spec["containers"].append(
            {"name": "autoscaler", "image": container["image"], "securityContext": security}
        )
    else:
        inherited = {key: container[key] for key in ("image", "securityContext", "volumeMounts")}
        spec["initContainers"] = [{"name": "wait-gcs-ready", **inherited}]
    container["env"] += [{"name": key, "value": value} for key, value in added.items()]
    spec["restartPolicy"] = "Never"
    return manifest


def set_readiness(namespace, name, ready):
    """What a kubelet would report."""
    address = namespace.get(f"pods/{name}")["status"].get("podIP") or next(_POD_ADDRESSES)
    container = {"name": "ray", "image": "", "imageID": "", "ready": ready, "restartCount": 0}
    status = {
        "phase": "Running",
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [container | {"state": {"running": {}}}],
    }
    namespace.patch(f"pods/{name}/status", {"status": status})


def create_pod(namespace, manifest, ready):
    namespace.create("pods", manifest | {"spec": manifest["spec"] | {"nodeName": NODE}})
    set_readiness(namespace, manifest["metadata"]["name"], ready)


def cluster_status(name, application="RUNNING", message="", **deployments):
    """Each of `deployments` is a status and a message."""
    statuses = {role: {"status": s, "message": text} for role, (s, text) in deployments.items()}
    serve = {"status": application, "message": message, "serveDeploymentStatuses": statuses}
    return {"rayClusterName": name, "applicationStatuses": {"chiasm": serve}}


def create_cluster(namespace, service, name):
    """Returns its spec."""
    owner = namespace.get(f"rayservices/{service}")
    metadata = {"name": name, "labels": owner["metadata"]["labels"]}
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata}
    spec = owner["spec"]["rayClusterConfig"]
    namespace.create("rayclusters", cluster | {"spec": spec})
    return spec


def pods_status(ready, condition="HeadPodReady", message=""):
    """A RayCluster's status, with one condition that is true."""
    holds = {"type": condition, "status": "True", "reason": condition, "message": message}
    holds["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    return {"conditions": [holds], "readyWorkerReplicas": ready}


def report_pods(namespace, cluster, *status):
    namespace.patch(f"rayclusters/{cluster}/status", {"status": pods_status(*status)})


def report(namespace, name, active=None, pending=None):
    generation = namespace.get(f"rayservices/{name}")["metadata"]["generation"]
    status = {
        "observedGeneration": generation,
        "activeServiceStatus": active or {},
        "pendingServiceStatus": pending or {},
    }
    namespace.patch(
        f"rayservices/{name}/status", [{"op": "add", "path": "/status", "value": status}]
    )


def endpoints(namespace, service):
    """The ready pods behind a Service, as Kubernetes' own controller works them out."""
    slices = namespace.find("endpointslices", f"kubernetes.io/service-name={service}")
    found = (endpoint for part in slices for endpoint in part["endpoints"] or [])
    return sorted(e["targetRef"]["name"] for e in found if e["conditions"]["ready"])
