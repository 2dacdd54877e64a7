"""Serve reports a replica's failed start only as text. This marks our cause, and finds it again."""

import contextlib
import re
from collections.abc import Iterator

from chiasm_engine.errors import StartupError

_MARKED_CAUSE = re.compile(r"cannot start: <<(.+?)>>")


@contextlib.contextmanager
def starting() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise RuntimeError("cannot start: <<" + f"{error}>>") from None


def startup_cause(report: str) -> str | None:
    causes = _MARKED_CAUSE.findall(report)
    return causes[-1] if causes else None
