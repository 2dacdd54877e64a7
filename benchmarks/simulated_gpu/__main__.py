"""How busy the engine keeps a simulated H100 that serves a 7B model. This is a simulation.

    python -m benchmarks.simulated_gpu [WORKLOAD ...] [--streams N ...] [--no-async-scheduling]

The scheduler, the queue, the worker's process, the batch building, the grammars, the media decoders
and the host's side of every kernel are real. There is no Ray and no router.
"""

import argparse
import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from msgspec import msgpack, structs

from benchmarks import sample_media
from benchmarks.simulated_gpu import host
from benchmarks.simulated_gpu.checkpoint import SCHEMA, write_checkpoint
from benchmarks.simulated_gpu.device import Timeline
from chiasm.in_process import InProcessStack
from chiasm.settings import settings_from
from chiasm_engine.config.heap import collect_less_often, freeze_start_up_objects
from chiasm_engine.intake import Prepared
from chiasm_engine.protocol.conversation import ChatRequest, Message, OutputFormat
from chiasm_engine.protocol.parts import ImagePart

CONTEXT, IMAGES_PER_SECOND, SECONDS = 4000, 10, 4
PENALTIES = {"repetition_penalty": 1.05, "frequency_penalty": 0.3, "presence_penalty": 0.3}


class Workload(NamedTuple):
    sampling: dict[str, float]
    has_schema: bool = False
    has_images: bool = False
    has_drafts: bool = False  # from a source that never matches, and from the answer so far


WORKLOADS = {
    "plain": Workload({}),
    "penalties": Workload(PENALTIES),
    "top_p": Workload({"top_p": 0.9}),
    "schema": Workload({}, has_schema=True),
    "images": Workload({}, has_images=True),
    "drafts": Workload({}, has_drafts=True),
    "everything": Workload(PENALTIES | {"top_p": 0.9}, has_schema=True, has_images=True),
}


class Result(NamedTuple):
    busy: float  # the device's part of the time
    tokens_per_second: float
    images_per_second: float


@contextlib.contextmanager
def simulated_stack(folder: Path, **settings: Any) -> Iterator[InProcessStack]:
    with (
        mock.patch.dict(os.environ, host.environment(folder)),
        host.with_one_gpu(),
        contextlib.closing(
            InProcessStack(settings_from({"model": str(folder), **settings}))
        ) as stack,
    ):
        yield stack


async def _read(stack: InProcessStack, prepared: Prepared, started: asyncio.Event) -> None:
    async for output in stack.backend([item.data for item in prepared.media])(prepared.request):
        msgpack.encode(output)  # as a replica does
        started.set()


async def measure(
    stack: InProcessStack, timeline: Timeline, workload: Workload, streams: int, seconds: float
) -> Result:
    # One prompt for all, so that they start at once. Each is still charged for its whole context.
    sampling: Any = {"temperature": 1.0, "max_tokens": 4000, **workload.sampling}
    schema = OutputFormat(json_schema=SCHEMA) if workload.has_schema else None
    request = ChatRequest([], sampling, raw_prompts=[[7] * CONTEXT], output_format=schema)
    (text,) = await stack.intake.prepare(request)
    if workload.has_drafts:
        text = text._replace(request=structs.replace(text.request, draft_source=(7,) * 1000))
    photo, images = [Message("user", [ImagePart(sample_media.jpeg(1000, 1000)), "What?"])], []
    for _ in range(workload.has_images * int(IMAGES_PER_SECOND * seconds)):
        request = ChatRequest(photo, {"max_tokens": 8}, cache_salt=os.urandom(8).hex())
        images += await stack.intake.prepare(request)

    starts = [asyncio.Event() for _ in range(streams)]
    readers = [asyncio.create_task(_read(stack, text, started)) for started in starts]
    all_started: asyncio.Future[Any] = asyncio.gather(*(started.wait() for started in starts))
    await asyncio.wait([all_started, *readers], return_when=asyncio.FIRST_COMPLETED)

    def counters() -> tuple[float, ...]:
        counts = stack.engine.stats.generated_tokens, stack.encoder.stats.chunks_encoded
        return time.monotonic(), timeline.busy_seconds(), *counts

    before = counters()
    for index, image in enumerate(images):
        await asyncio.sleep(before[0] + index / IMAGES_PER_SECOND - time.monotonic())
        readers.append(asyncio.create_task(_read(stack, image, asyncio.Event())))
    await asyncio.sleep(before[0] + seconds - time.monotonic())
    elapsed, *changes = (now - then for now, then in zip(counters(), before, strict=True))
    for reader in readers:
        reader.cancel()
    for outcome in await asyncio.gather(*readers, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    return Result(*(change / elapsed for change in changes))


async def report(folder: Path, names: list[str], counts: list[int], *, overlapped: bool) -> None:
    # Beside 256 streams, the images need slots of their own.
    with simulated_stack(folder, async_scheduling=overlapped, max_num_seqs=288) as stack:
        freeze_start_up_objects()  # as in a replica
        collect_less_often()
        timeline = Timeline(folder / host.TIMELINE)
        for name in names:
            await measure(stack, timeline, WORKLOADS[name], 1, 0.5)  # starts the media decoders
            for streams in counts:
                busy, tokens, images = await measure(
                    stack, timeline, WORKLOADS[name], streams, SECONDS
                )
                print(
                    f"simulated: {name}, {streams} streams: the device is {busy:.1%} busy, "
                    f"{tokens:.0f} tokens/s, {images:.1f} images/s",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 64, 256])
    parser.add_argument("--async-scheduling", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        asyncio.run(
            report(
                Path(scratch),
                options.workloads,
                options.streams,
                overlapped=options.async_scheduling,
            )
        )
