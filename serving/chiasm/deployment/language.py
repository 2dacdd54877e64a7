"""The language role: an engine that pulls embeddings from an encoder, remote or its own."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec import msgpack

from chiasm.deployment.devices import replica_starter
from chiasm.deployment.encoder import LocalEncoder, RemoteEncoder
from chiasm.deployment.media_store import StoredMedia
from chiasm.deployment.replica import own_status, starting
from chiasm.deployment.streams import streamed
from chiasm.router.replies import ReplicaStatus
from chiasm.settings import Settings
from chiasm_engine.model import Model
from chiasm_engine.protocol import EncodedChunk, GenerationRequest


class LanguageReplica:
    def __init__(self, settings: Settings, encoders: Any | None) -> None:
        with starting():
            model = Model(settings.model)
            starter = replica_starter(model, settings)
            self._engine = starter.engine(settings.language)
            self._encoder = (
                LocalEncoder(starter, settings)
                if encoders is None
                else RemoteEncoder(model, encoders, settings.fleet.replica_wait_timeout)
            )

    @streamed
    async def generate(
        self, encoded_request: bytes, media: Sequence[StoredMedia]
    ) -> AsyncGenerator[bytes, None]:
        request = msgpack.decode(encoded_request, type=GenerationRequest)

        def pull(item: int, chunks: range) -> AsyncGenerator[EncodedChunk, None]:
            return self._encoder.pull(request.media[item], media[item], chunks)

        async with contextlib.aclosing(self._engine.generate(request, pull)) as outputs:
            async for output in outputs:
                yield msgpack.encode(output)

    async def status(self) -> ReplicaStatus:
        self._engine.check_health()
        own_encoder = [self._encoder.stats] if isinstance(self._encoder, LocalEncoder) else []
        return own_status("language", self._engine.stats, *own_encoder)

    async def check_health(self) -> None:
        self._engine.check_health()
