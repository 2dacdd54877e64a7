"""Errors whose messages are written for users: one line, with the cause, and safe to send."""


class ChiasmError(Exception):
    """A request failed through no fault of its own."""


class InvalidRequestError(ChiasmError):
    """The request cannot be served as it is. Sending it again will not help."""


class UnavailableError(ChiasmError):
    """A process that the request needed is gone. Sending it again may help."""


class ReplicaLostError(UnavailableError):
    """The replica died, broke or serves another model now. Another one can take over."""


class OverloadedError(UnavailableError):
    """The server has no room for the request yet."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds


class StartupError(ChiasmError):
    """The model or the settings cannot be served."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def drop_frames(error: BaseException | None) -> None:
    """An error that crossed tasks forms a cycle with their frames, which keeps the request's media
    until the collector next runs. Ours say all in their message, so they can do without."""
    if isinstance(error, ChiasmError):
        while error is not None and error.__traceback__:
            error.__traceback__, error = None, error.__cause__ or error.__context__
