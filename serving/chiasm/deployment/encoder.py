"""The encoder role, and the two ways in which a language replica reaches an encoder."""

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from chiasm.deployment.devices import replica_starter
from chiasm.deployment.media_store import StoredMedia
from chiasm.deployment.replica import own_status, starting
from chiasm.deployment.streams import StreamingMethod, streamed
from chiasm.router.replies import ReplicaStatus
from chiasm.router.service import MOST_ATTEMPTS, ReplicaLostError
from chiasm.settings import Settings
from chiasm_engine.errors import UnavailableError
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.model import Model
from chiasm_engine.protocol import EncodedChunk, MediaItem

if TYPE_CHECKING:
    from chiasm_engine.encoder.encoder import EncoderStats
    from chiasm_engine.startup import Starter


class LocalEncoder:
    def __init__(self, starter: "Starter", settings: Settings) -> None:
        self._encoder = starter.encoder(DecoderPool(settings.decoder), settings.encoder)

    @property
    def stats(self) -> "EncoderStats":
        return self._encoder.stats

    def pull(
        self, item: MediaItem, media: StoredMedia, chunks: range
    ) -> AsyncGenerator[EncodedChunk, None]:
        return self._encoder.encode(item, media.read, chunks)


class RemoteEncoder:
    def __init__(self, model: Model, deployment: Any, wait_seconds: float) -> None:
        self._fingerprint = model.fingerprint
        self._encode = StreamingMethod(deployment, "encode", "encoder", wait_seconds)

    async def pull(
        self, item: MediaItem, media: StoredMedia, chunks: range
    ) -> AsyncGenerator[EncodedChunk, None]:
        """Chunks that are lost with an encoder are simply asked for again."""
        for _ in range(MOST_ATTEMPTS):
            stream = self._encode(self._fingerprint, msgpack.encode(item), media, chunks)
            with contextlib.suppress(ReplicaLostError):
                async with contextlib.aclosing(stream):
                    async for chunk in stream:
                        chunks = chunks[1:]
                        yield chunk
                return
        raise UnavailableError(f"{item.label}: encoding was cut short {MOST_ATTEMPTS} times")


class EncoderReplica:
    def __init__(self, settings: Settings) -> None:
        with starting():
            self._model = Model(settings.model)
            self._encoder = LocalEncoder(replica_starter(self._model, settings), settings)

    @streamed
    def encode(
        self, fingerprint: str, item: bytes, media: StoredMedia, chunks: range
    ) -> AsyncGenerator[EncodedChunk, None]:
        self._model.check_fingerprint(fingerprint)
        return self._encoder.pull(msgpack.decode(item, type=MediaItem), media, chunks)

    async def status(self) -> ReplicaStatus:
        return own_status("encoder", self._encoder.stats)
