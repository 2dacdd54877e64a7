"""The one path that every front's requests take."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Sequence
from typing import Protocol, TypeVar

from chiasm.router.answer import Answer
from chiasm.router.replies import Piece
from chiasm_engine.errors import ChiasmError, InvalidRequestError, UnavailableError
from chiasm_engine.inputs.conversation import ChatRequest
from chiasm_engine.inputs.intake import Intake
from chiasm_engine.protocol import GenerationRequest, Output

T = TypeVar("T")

logger = logging.getLogger(__name__)

# Bounded, so that a request which itself kills replicas cannot work through the whole fleet.
MOST_ATTEMPTS = 3
_SHUTTING_DOWN = "the server is shutting down"


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not serve."""


class ReplicaLostError(UnavailableError):
    """The replica died during the call. Another one can take over."""


class Generate(Protocol):
    def __call__(
        self, request: GenerationRequest, media: Sequence[bytes], /
    ) -> AsyncGenerator[Output, None]: ...


def for_caller(error: Exception) -> ChiasmError:
    """Other exceptions may hold paths or payloads, so they go to the log only."""
    if isinstance(error, ChiasmError):
        return error
    logger.error("a request failed", exc_info=error)
    return ChiasmError("internal error; the server's log has the cause")


class ChatService:
    def __init__(self, intake: Intake, generate: Generate, model_name: str, max_len: int) -> None:
        self.model_name = model_name
        self.max_len = max_len
        self.active = 0
        self.resumed = 0
        self._intake = intake
        self._generate = generate
        self._drain_deadline: float | None = None
        self._waits: set[asyncio.Timeout] = set()

    @property
    def is_draining(self) -> bool:
        return self._drain_deadline is not None

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise UnknownModelError(
                f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}"
            )

    async def count_tokens(self, chat: ChatRequest) -> int:
        return await self._intake.count_tokens(chat)

    async def complete(self, chat: ChatRequest) -> Piece:
        whole = Piece()
        async for piece in self.stream(chat):
            whole.text += piece.text
            whole.token_ids += piece.token_ids
            whole.logprobs += piece.logprobs
            whole.summary = piece.summary
        return whole

    async def stream(self, chat: ChatRequest) -> AsyncGenerator[Piece, None]:
        """Ends with a piece that has a summary, or raises. Closing it cancels the work."""
        if self.is_draining:
            raise UnavailableError(_SHUTTING_DOWN)
        self.active += 1
        try:
            async with contextlib.aclosing(self._pieces(chat)) as pieces:
                while piece := await self._unless_drained(anext(pieces, None)):
                    yield piece
        finally:
            self.active -= 1

    async def drain(self, grace: float) -> None:
        """Refuses new requests, and fails those that have not ended after `grace` seconds."""
        loop = asyncio.get_running_loop()
        self._drain_deadline = deadline = loop.time() + grace
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(deadline)
        while self.active and loop.time() < deadline + 1:
            await asyncio.sleep(0.05)

    async def _unless_drained(self, step: Awaitable[T]) -> T:
        wait = asyncio.timeout_at(self._drain_deadline)
        try:
            async with wait:
                self._waits.add(wait)
                return await step
        except TimeoutError as error:
            if wait.expired():
                raise UnavailableError(_SHUTTING_DOWN) from error
            raise
        finally:
            self._waits.discard(wait)

    async def _pieces(self, chat: ChatRequest) -> AsyncGenerator[Piece, None]:
        started = time.monotonic()
        prepared = await self._intake.prepare(chat)
        answer = Answer(prepared, self._intake.tokenizer, time.monotonic() - started)
        media = [item.data for item in prepared.media]
        for attempts_left in reversed(range(MOST_ATTEMPTS)):
            try:
                outputs = self._generate(answer.remaining_request, media)
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        yield (piece := answer.extend(output))
                        if piece.summary:
                            return
                raise ReplicaLostError("the language replica ended the stream early")
            except ReplicaLostError:
                if not attempts_left:
                    raise
                self.resumed += 1
