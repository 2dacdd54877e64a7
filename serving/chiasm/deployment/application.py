"""Wires the roles into one Serve application, and runs it."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import serve

from chiasm.deployment.devices import actor_options
from chiasm.deployment.encoder import EncoderReplica
from chiasm.deployment.language import LanguageReplica
from chiasm.deployment.replica import startup_cause
from chiasm.deployment.router import RouterReplica
from chiasm.serve_config import NAME
from chiasm.settings import Role, Settings, flat_values, settings_from
from chiasm_engine.errors import StartupError

_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


def build(arguments: dict[str, Any]) -> Any:
    """What a Serve config imports. `arguments` are settings, under their flat names."""
    settings = settings_from(arguments)

    def deployment(replica: type, role: Role) -> Any:
        return serve.deployment(
            replica,
            name=role,
            num_replicas=settings.fleet.replicas(role).least,
            ray_actor_options=actor_options(role, settings),
            # The engine and the encoder queue their own work, and can see what Serve cannot.
            max_ongoing_requests=10_000,
            health_check_period_s=1,
            graceful_shutdown_timeout_s=settings.fleet.shutdown_grace + 5,
            max_constructor_retry_count=2,
            logging_config=_LOGGING,
        )

    encoders = None
    if settings.fleet.encoder == "disaggregated":
        encoders = deployment(EncoderReplica, "encoder").bind(settings)
    language = deployment(LanguageReplica, "language").bind(settings, encoders)
    return deployment(RouterReplica, "router").bind(settings, language, encoders)


class RunningApplication:
    def __init__(self, settings: Settings, folder: Path, on_ready: Callable[[str], None]) -> None:
        """Returns when every replica is ready, and names each role as it gets there."""
        self._grace = settings.fleet.shutdown_grace
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        application = build(flat_values(settings))
        target = serve.RunTarget(application, name=NAME, route_prefix=None)
        (self._router,) = serve.run_many([target], wait_for_applications_running=False)

        ready: set[str] = set()
        while True:
            status = serve.status().applications[NAME]
            for role, deployment in status.deployments.items():
                if cause := startup_cause(deployment.message):
                    raise StartupError(cause)
                if deployment.status == "HEALTHY" and role not in ready:
                    ready.add(role)
                    on_ready(role)
            if status.status == "RUNNING":
                return
            if status.status in ("DEPLOY_FAILED", "UNHEALTHY"):
                logs = folder / "session_latest" / "logs" / "serve"
                raise StartupError(f"a replica failed to start; the logs are in {logs}")
            time.sleep(0.2)

    def drain(self) -> None:
        self._router._init(_run_router_in_separate_loop=True)  # this process has no event loop
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
            self._router.drain.remote().result(timeout_s=self._grace + 5)
