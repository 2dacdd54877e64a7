"""What the replicas of every role have in common."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

import msgspec
from ray import serve

from chiasm.router.replies import ReplicaStatus
from chiasm.settings import Role
from chiasm_engine.errors import StartupError

_MARKED_CAUSE = re.compile(r"cannot start: <<(.+?)>>")


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Serve reports a failed start only as text. Marks our cause, for `startup_cause` to find."""
    try:
        yield
    except StartupError as error:
        raise RuntimeError("cannot start: <<" + f"{error}>>") from None


def startup_cause(report: str) -> str | None:
    causes = _MARKED_CAUSE.findall(report)
    return causes[-1] if causes else None


def own_status(role: Role, *stats: msgspec.Struct | Mapping[str, float]) -> ReplicaStatus:
    values = {name: value for part in stats for name, value in msgspec.to_builtins(part).items()}
    replica_id = serve.get_replica_context().replica_id.unique_id
    return ReplicaStatus(role, replica_id, os.getpid(), values)
