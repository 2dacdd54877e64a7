"""Clients of a running server. Failures are raised as `ChiasmError` and its subclasses."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Self, Unpack

import grpc

from chiasm.client.prompts import Options, Prompt, build_request
from chiasm.client.reply import Reply
from chiasm.defaults import DEFAULT_ADDRESS
from chiasm.v1 import inference_pb2 as pb
from chiasm.v1.inference_pb2_grpc import InferenceStub
from chiasm_engine.errors import ChiasmError, InvalidRequestError, UnavailableError

_KINDS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidRequestError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
}


def _channel_options(address: str) -> list[tuple[str, int]]:
    options = [("grpc.max_receive_message_length", -1)]
    if address.startswith(("127.", "localhost:", "[::1]")):
        options.append(("grpc.enable_http_proxy", 0))  # gRPC would send even these to $http_proxy
    return options


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        details = error.details() or error.code().name
        if details.startswith("failed to connect"):
            details = f"no server answers at {address}; is `chiasm serve` running?"
        raise _KINDS.get(error.code(), ChiasmError)(details) from error


class Client:
    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        """`timeout` is each call's deadline, in seconds."""
        self._address, self._timeout = address, timeout
        self._channel = grpc.insecure_channel(address, _channel_options(address))
        self._server = InferenceStub(self._channel)

    def chat(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        with _explained(self._address):
            return Reply.from_proto(
                self._server.Chat(build_request(prompt, options), self._timeout)
            )

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        """Leaving the loop early cancels the request."""
        call = self._server.ChatStream(build_request(prompt, options), self._timeout)
        try:
            with _explained(self._address):
                yield from map(Reply.from_proto, call)
        finally:
            call.cancel()

    def count_tokens(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        with _explained(self._address):
            return self._server.CountTokens(build_request(prompt, options), self._timeout).count

    def status(self) -> pb.Status:
        with _explained(self._address):
            return self._server.GetStatus(pb.StatusRequest(), self._timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it on the loop that will use it. Files are read on a thread."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._address, self._timeout = address, timeout
        self._channel = grpc.aio.insecure_channel(address, _channel_options(address))
        self._server = InferenceStub(self._channel)

    async def chat(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        request = await asyncio.to_thread(build_request, prompt, options)
        with _explained(self._address):
            return Reply.from_proto(await self._server.Chat(request, timeout=self._timeout))

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Reply, None]:
        request = await asyncio.to_thread(build_request, prompt, options)
        call = self._server.ChatStream(request, timeout=self._timeout)
        try:
            with _explained(self._address):
                async for piece in call:
                    yield Reply.from_proto(piece)
        finally:
            call.cancel()

    async def count_tokens(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        request = await asyncio.to_thread(build_request, prompt, options)
        with _explained(self._address):
            return (await self._server.CountTokens(request, timeout=self._timeout)).count

    async def status(self) -> pb.Status:
        with _explained(self._address):
            return await self._server.GetStatus(pb.StatusRequest(), timeout=self._timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
