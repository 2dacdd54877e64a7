"""The router role. It runs servers of its own: Serve's proxy costs seven times the CPU a token."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec import msgpack
from ray.serve.exceptions import RayServeException

from chiasm.deployment import media_store
from chiasm.deployment.replica import own_status, starting
from chiasm.deployment.streams import StreamingMethod
from chiasm.router.replies import FleetStatus, ReplicaStatus
from chiasm.router.service import ChatService
from chiasm.settings import Settings
from chiasm.sources.reader import UrlReader
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.inputs.intake import Intake
from chiasm_engine.model import Model
from chiasm_engine.protocol import GenerationRequest, Output

_STATUS_TIMEOUT_SECONDS = 5.0

_outputs = msgpack.Decoder(Output)


async def _ask_replicas(deployment: Any) -> list[ReplicaStatus]:
    """The replicas that answer. The controller's list would still hold one that has just died."""
    try:
        call = deployment.broadcast("status")
        answers = await call.results_async(
            timeout_s=_STATUS_TIMEOUT_SECONDS, return_exceptions=True
        )
    except (TimeoutError, RayServeException):
        return []
    return [answer for answer in answers if isinstance(answer, ReplicaStatus)]


class RouterReplica:
    async def __init__(self, settings: Settings, language: Any, encoders: Any | None) -> None:  # type: ignore[misc]
        from chiasm.fronts.grpc_server import start_grpc
        from chiasm.fronts.http_app import build_app
        from chiasm.fronts.http_server import HttpServer

        fleet, front = settings.fleet, settings.front
        self._grace = fleet.shutdown_grace
        self._language = StreamingMethod(
            language, "generate", "language", fleet.replica_wait_timeout
        )
        self._wanted = [(language, fleet.replicas("language").least)]
        if encoders is not None:
            self._wanted.append((encoders, fleet.replicas("encoder").least))
        with starting():
            model = Model(settings.model)
            intake = Intake(
                model, DecoderPool(settings.decoder), UrlReader(settings.sources), settings.intake
            )
            name = front.served_model_name or settings.model.model
            self._service = ChatService(intake, self._generate, name, model.max_len)
            self._grpc = await start_grpc(self._service, self.status, front)
            app = build_app(self._service, self.status, front.max_request_bytes)
            self._http = HttpServer(app, front)

    async def _generate(
        self, request: GenerationRequest, media: Sequence[bytes]
    ) -> AsyncGenerator[Output, None]:
        stream = self._language(msgpack.encode(request), await media_store.store(media))
        async with contextlib.aclosing(stream):
            async for output in stream:
                yield _outputs.decode(output)

    async def status(self) -> FleetStatus:
        service = self._service
        roles = await asyncio.gather(*(_ask_replicas(handle) for handle, _ in self._wanted))
        complete = all(len(r) >= count for r, (_, count) in zip(roles, self._wanted, strict=True))
        stats = {"requests_active": service.active, "streams_resumed": service.resumed}
        replicas = [own_status("router", stats), *(replica for role in roles for replica in role)]
        return FleetStatus(complete and not service.is_draining, replicas)

    async def drain(self) -> None:
        await self._service.drain(self._grace)
        await asyncio.gather(self._grpc.stop(1), self._http.stop())

    async def __del__(self) -> None:
        if hasattr(self, "_http"):  # it started
            await self.drain()
