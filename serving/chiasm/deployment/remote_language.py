"""The language replicas, as a router sees them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec import msgpack

from chiasm.deployment import media_store
from chiasm.deployment.streams import Affinity, StreamingMethod
from chiasm.fleet.routing import prefix_marks
from chiasm.router.service import Generate
from chiasm.settings import FleetSettings
from chiasm_engine.protocol import GenerationRequest, Output

_outputs = msgpack.Decoder(Output)


class RemoteLanguage:
    def __init__(self, language: Any, encoders: Any | None, fleet: FleetSettings) -> None:
        self._wait_seconds = wait = fleet.replica_wait_timeout
        self._generate = StreamingMethod(language, "generate", "language", wait)
        self._has_choice = fleet.replicas("language").most > 1
        self._sleeper = encoders if fleet.replicas("encoder").least == 0 else None
        self._waking: asyncio.Task[None] | None = None

    def __call__(self, media: Sequence[bytes]) -> Generate:
        stored: list[media_store.StoredMedia] = []
        shunned: set[str] = set()

        async def generate(request: GenerationRequest) -> AsyncGenerator[Output, None]:
            if media and not stored:
                self._wake_encoders()
                stored[:] = await media_store.store(media)
            affinity = Affinity(prefix_marks(request) if self._has_choice else ())
            stream = self._generate(affinity, shunned, msgpack.encode(request), list(stored))
            try:
                async with contextlib.aclosing(stream):
                    async for output in stream:
                        yield _outputs.decode(output)
            except media_store.MediaLostError:
                stored.clear()
                raise

        return generate

    def _wake_encoders(self) -> None:
        """So that they load alongside a language replica that is waking, and not after it."""

        async def wake(encoders: Any) -> None:
            with contextlib.suppress(Exception):  # the request itself will report any trouble
                await asyncio.wait_for(encoders.status.remote(), self._wait_seconds)

        if self._sleeper is not None and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(wake(self._sleeper))
