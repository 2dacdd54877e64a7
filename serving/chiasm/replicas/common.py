"""What the replicas of every role have in common."""

import functools
import os
from collections.abc import Mapping

import msgspec

from chiasm.replicas.downloads import with_retries
from chiasm.replicas.leftovers import end_leftovers
from chiasm.replicas.logs import start_logging
from chiasm.replicas.node import NodeWatch
from chiasm.replicas.revisions import pinned
from chiasm.replicas.tracing import Tracing
from chiasm.router.replies import ReplicaStatus
from chiasm.settings import Role, Settings
from chiasm.transport.streams import own_id
from chiasm_engine.config.heap import collect_less_often
from chiasm_engine.config.settings import ModelSettings
from chiasm_engine.errors import ReplicaLostError, UnavailableError
from chiasm_engine.models.model import Model
from chiasm_engine.protocol.adapters import AdapterId

_CLUSTER_MAX_LEN = 32_768


def settle_in(settings: Settings) -> NodeWatch:
    """The first thing that a replica does."""
    start_logging(settings.api)
    end_leftovers()
    collect_less_often()  # Serve itself freezes the objects of the start
    return NodeWatch()


def start_tracing(role: Role, settings: Settings) -> Tracing:
    attributes = {
        "service.instance.id": own_id(),
        "chiasm.role": role,
        "chiasm.model_name": settings.model_names[0],
    }
    return Tracing(settings.api.otlp_traces_endpoint, attributes)


def open_model(settings: ModelSettings, *, weights: bool = True) -> Model:
    pin = functools.partial(pinned, settings)
    model = with_retries(lambda: Model(settings, weights=weights, pin=pin))
    if settings.max_model_len is None:
        # The usual default follows a machine's memory, and all of a cluster's must agree.
        model.max_len = min(model.family.language_shape.context, _CLUSTER_MAX_LEN)
    return model


def own_status(role: Role, *stats: msgspec.Struct | Mapping[str, float]) -> ReplicaStatus:
    values = {name: value for part in stats for name, value in msgspec.to_builtins(part).items()}
    return ReplicaStatus(role, own_id(), os.getpid(), values)


def check_same_model(model: Model, fingerprint: str, adapter: AdapterId | None) -> None:
    """During a roll-over, another replica may still have the caller's model and adapter."""
    try:
        model.check_fingerprint(fingerprint)
        if adapter:
            model.check_adapter(adapter.name, adapter.digest)
    except UnavailableError as error:
        raise ReplicaLostError(str(error)) from error
