"""Media bytes go into Ray's object store once, and only references to them travel."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from chiasm.router.service import ReplicaLostError


class StoredMedia(NamedTuple):
    """A wrapper, because Ray and Serve replace a bare reference in a call with its value."""

    reference: Any

    async def read(self) -> bytes:
        try:
            data: bytes = await self.reference
        except ray.exceptions.RayError as error:
            # The router stores the bytes anew when it tries again.
            raise ReplicaLostError("the media's bytes were lost on the way") from error
        return data


async def store(media: Sequence[bytes]) -> list[StoredMedia]:
    if not media:
        return []
    return await asyncio.to_thread(lambda: [StoredMedia(ray.put(data)) for data in media])
