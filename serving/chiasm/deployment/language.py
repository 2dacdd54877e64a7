"""The language role: an engine that pulls embeddings from an encoder, remote or its own."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any

from msgspec import msgpack

from chiasm.deployment.encoder import LocalEncoder, RemoteEncoder
from chiasm.deployment.media_store import StoredMedia
from chiasm.deployment.replica import own_status, starting
from chiasm.deployment.streams import streamed
from chiasm.router.replies import ReplicaStatus
from chiasm.settings import Settings
from chiasm_engine.engine import Engine
from chiasm_engine.model import Model
from chiasm_engine.protocol import EncodedChunk, GenerationRequest
from chiasm_engine.scheduler.limits import limits_for


class LanguageReplica:
    def __init__(self, settings: Settings, core_board: Path, encoders: Any | None) -> None:
        # Imported here because the command imports this module too.
        from chiasm_engine.executor.local import LocalExecutor
        from chiasm_engine.platforms.cpu import CpuPlatform

        with starting():
            model = Model(settings.model)
            limits = limits_for(settings.language, model.family.decoder_shape, model.max_len)
            eager = settings.language.enforce_eager
            executor = LocalExecutor(model, CpuPlatform(core_board), limits, eager=eager)
            self._engine = Engine(model, executor, limits)
            self._encoder = (
                LocalEncoder(model, settings.encoder, settings.decoder, core_board)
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
