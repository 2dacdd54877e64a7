"""Errors whose messages are written for users: one line, with the cause, and safe to send."""


class ChiasmError(Exception):
    """A request failed through no fault of its own."""


class InvalidRequestError(ChiasmError):
    """The request cannot be served as it is. Sending it again will not help."""


class UnavailableError(ChiasmError):
    """A process that the request needed is gone. Sending it again may help."""


class StartupError(ChiasmError):
    """The model or the settings cannot be served."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
