"""Runs the HTTP front on an event loop and in a process that belong to someone else."""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from chiasm.fronts.ports import listen
from chiasm.settings import FrontSettings

# Longer than clients and load balancers keep an idle connection, so that they close it first and
# never send a request into one that we are closing.
_KEEP_ALIVE_SECONDS = 620


class _GuestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    def __init__(self, app: ASGIApp, settings: FrontSettings) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._server = _GuestServer(config)
        self._task = asyncio.create_task(self._server.serve([listen(settings, "http_port")]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._task
