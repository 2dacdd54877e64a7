"""The routes of the OpenAI-compatible front."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from chiasm.fronts.openai_replies import (
    BodyTooLargeError,
    ChatReplies,
    Json,
    error_body,
    error_reply,
)
from chiasm.fronts.openai_requests import chat_request, parse_chat
from chiasm.router.replies import ReadStatus
from chiasm.router.service import ChatService

# Gives a whole reply, or the events of a streamed one.
Handler = Callable[[bytearray], Awaitable[Json | AsyncGenerator[Json, None]]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _json(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


async def _send_events(first: Json, rest: AsyncGenerator[Json, None], send: Send) -> None:
    async def send_event(data: bytes, *, more: bool = True) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more}
        )

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await send_event(msgspec.json.encode(first))
    try:
        async for event in rest:
            await send_event(msgspec.json.encode(event))
    except Exception as error:
        await send_event(msgspec.json.encode(error_reply(error)[1]), more=False)
    else:
        await send_event(b"[DONE]", more=False)


class _Post:
    """Runs a handler for as long as its caller is connected, and no longer."""

    def __init__(self, handler: Handler, max_bytes: int) -> None:
        self._handler = handler
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read(Request(scope, receive))
        except ClientDisconnect:
            return
        except BodyTooLargeError as error:
            status, reply = error_reply(error)
            await _json(reply, status)(scope, receive, send)
            return
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._answer(body, scope, receive, send))
            # Once the body is read, the only message left to receive is the end of the exchange.
            await receive()
            work.cancel()

    async def _read(self, request: Request) -> bytearray:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        async for data in request.stream():
            body += data
            if max(declared, len(body)) > self._max_bytes:
                raise BodyTooLargeError(
                    f"the body is over the limit of {self._max_bytes} bytes (--max-request-bytes)"
                )
        return body

    async def _answer(self, body: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, reply = 200, await self._handler(body)
            if not isinstance(reply, dict):
                async with contextlib.aclosing(reply):
                    # The headers wait for the first token, so that a bad file is a plain 400.
                    await _send_events(await anext(reply), reply, send)
                return
        except Exception as error:
            status, reply = error_reply(error)
        await _json(reply, status)(scope, receive, send)


def build_app(service: ChatService, read_status: ReadStatus, max_bytes: int) -> Starlette:
    started = int(time.time())

    async def chat_completions(data: bytearray) -> Json | AsyncGenerator[Json, None]:
        body = parse_chat(data)
        service.check_model(body.model)
        chat, replies = chat_request(body), ChatReplies(body, service.model_name)

        async def chunks() -> AsyncGenerator[Json, None]:
            async with contextlib.aclosing(service.stream(chat)) as pieces:
                async for piece in pieces:
                    for chunk in replies.chunks(piece):
                        yield chunk

        return chunks() if body.stream else replies.whole(await service.complete(chat))

    async def tokenize(data: bytearray) -> Json:
        body = parse_chat(data)
        service.check_model(body.model)
        count = await service.count_tokens(chat_request(body))
        return {"count": count, "max_model_len": service.max_len}

    async def models(_: Request) -> Response:
        model = {"id": service.model_name, "object": "model", "created": started}
        model |= {"owned_by": "chiasm", "max_model_len": service.max_len}
        return _json({"object": "list", "data": [model]})

    async def health(_: Request) -> Response:
        healthy = (await read_status()).healthy
        return _json({"healthy": healthy}, 200 if healthy else 503)

    async def no_route(_: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return _json(error_body(error.status_code, error.detail), error.status_code)

    routes = [
        Route("/v1/chat/completions", _Post(chat_completions, max_bytes), methods=["POST"]),
        Route("/tokenize", _Post(tokenize, max_bytes), methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: no_route})
