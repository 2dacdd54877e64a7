import socket

from chiasm.settings import FrontSettings, flag
from chiasm_engine.errors import StartupError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(settings: FrontSettings, port_setting: str) -> socket.socket:
    host, port = settings.host, getattr(settings, port_setting)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0].lower()
        raise StartupError(
            f"cannot listen on {address(host, port)}: {cause} (--host, {flag(port_setting)})"
        ) from error


def check_ports(settings: FrontSettings) -> None:
    with listen(settings, "grpc_port"), listen(settings, "http_port"):
        pass
