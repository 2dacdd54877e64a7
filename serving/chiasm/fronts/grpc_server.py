"""The gRPC front, with standard health and reflection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from chiasm.fronts import grpc_messages
from chiasm.fronts.ports import address, listen
from chiasm.router.replies import ReadStatus
from chiasm.router.service import ChatService, UnknownModelError, for_caller
from chiasm.settings import FrontSettings
from chiasm.v1 import inference_pb2 as pb
from chiasm.v1 import inference_pb2_grpc
from chiasm_engine.errors import InvalidRequestError, UnavailableError

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_WATCH_PERIOD_SECONDS = 1.0
_CODES = (
    (UnknownModelError, grpc.StatusCode.NOT_FOUND),
    (InvalidRequestError, grpc.StatusCode.INVALID_ARGUMENT),
    (UnavailableError, grpc.StatusCode.UNAVAILABLE),
    (Exception, grpc.StatusCode.INTERNAL),
)


@contextlib.asynccontextmanager
async def _as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        code = next(code for kind, code in _CODES if isinstance(error, kind))
        await context.abort(code, str(for_caller(error)))


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: ChatService, read_status: ReadStatus) -> None:
        self._service = service
        self._read_status = read_status

    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.ChatReply:
        async with _as_status(context):
            return await grpc_messages.answer(self._service, request)

    async def ChatStream(self, request: pb.ChatRequest, context: Context) -> None:  # type: ignore[override]
        # Written rather than yielded: gRPC would leave a cancelled call's generator unclosed.
        async with _as_status(context):
            self._service.check_model(request.model)
            pieces = self._service.stream(grpc_messages.chat_request(request))
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    reply = grpc_messages.chat_reply(piece, token_ids=request.return_token_ids)
                    try:
                        await context.write(reply)
                    except grpc.aio.InternalError:  # the caller has just left
                        return

    async def CountTokens(self, request: pb.ChatRequest, context: Context) -> pb.TokenCount:
        async with _as_status(context):
            self._service.check_model(request.model)
            count = await self._service.count_tokens(grpc_messages.chat_request(request))
            return pb.TokenCount(count=count, max_model_len=self._service.max_len)

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.Status:
        async with _as_status(context):
            return grpc_messages.status_reply(self._service.model_name, await self._read_status())


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, read_status: ReadStatus) -> None:
        self._read_status = read_status

    async def _health(self, service: str) -> Any:
        if service not in ("", SERVICE):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        healthy = (await self._read_status()).healthy
        return health_pb2.HealthCheckResponse(status="SERVING" if healthy else "NOT_SERVING")

    async def Check(self, request: Any, context: Context) -> Any:
        health = await self._health(request.service)
        if health.status == health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health

    async def Watch(self, request: Any, context: Context) -> None:
        sent = None
        while True:
            if (health := await self._health(request.service)) != sent:
                await context.write(sent := health)
            await asyncio.sleep(_WATCH_PERIOD_SECONDS)


async def start_grpc(
    service: ChatService, read_status: ReadStatus, settings: FrontSettings
) -> grpc.aio.Server:
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # on by default, where it hides a taken port
            ("grpc.max_receive_message_length", settings.max_request_bytes),
        ]
    )
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(service, read_status), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(read_status), server)
    reflection.enable_server_reflection([SERVICE, _HEALTH_SERVICE, reflection.SERVICE_NAME], server)
    listen(settings, "grpc_port").close()  # gRPC's own error would not give the cause
    server.add_insecure_port(address(settings.host, settings.grpc_port))
    await server.start()
    return server
