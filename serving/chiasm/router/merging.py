"""Reads several streams as one."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

T = TypeVar("T")


async def merged(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """The others start once the first has given an item. The first error ends them all."""
    queue: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        try:
            async with contextlib.aclosing(stream):
                async for item in stream:
                    await queue.put((item,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps, unfinished = [asyncio.create_task(pump(streams[0]))], len(streams)
    try:
        while unfinished:
            if isinstance(entry := await queue.get(), Exception):
                raise entry
            pumps += [asyncio.create_task(pump(stream)) for stream in streams[len(pumps) :]]
            if entry is None:
                unfinished -= 1
            else:
                yield entry[0]
    finally:
        for task in pumps:
            task.cancel()
