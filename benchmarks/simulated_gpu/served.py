"""The simulated GPU behind `chiasm serve` with default settings: real Ray, router and clients.

python -m benchmarks.simulated_gpu.served [--streams N ...]

The last rows have short prompts, with which the device writes tokens faster than a router can send
them one by one.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import os
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import chiasm
from benchmarks import sample_media, servers
from benchmarks.simulated_gpu import host
from benchmarks.simulated_gpu.checkpoint import write_checkpoint
from benchmarks.simulated_gpu.device import Timeline
from chiasm.bench.targets import GrpcTarget, OpenAITarget, Question, Target
from chiasm_engine.config.shapes import Size
from chiasm_engine.models.resize import resized_pixels

CONTEXT, SHORT_CONTEXT, SECONDS, PHOTOS = 4000, 50, 4, 21
JPEG = sample_media.jpeg(1000, 1000)


class Served(NamedTuple):
    url: str
    address: str
    timeline: Timeline
    router: psutil.Process

    def metric(self, name: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def counters(self) -> tuple[float, ...]:
        tokens = self.metric("chiasm_inter_token_latency_seconds_count")  # as the router counts
        router_seconds = sum(self.router.cpu_times()[:2])
        return time.monotonic(), self.timeline.busy_seconds(), tokens, router_seconds


@contextlib.contextmanager
def serving(folder: Path, *flags: str) -> Iterator[Served]:
    with (
        mock.patch.dict(os.environ, host.environment(folder)),
        servers.chiasm(folder, *flags) as (server, address),
        chiasm.Client(address) as client,
    ):
        (router,) = (one.pid for one in client.status().replicas if one.role == "router")
        yield Served(server.url, address, Timeline(folder / host.TIMELINE), psutil.Process(router))


async def stream(served: Served, target: Target, streams: int, context: int = CONTEXT) -> str:
    question = Question(" a" * context, tokens=4000)
    readers = [asyncio.create_task(target.ask(question)) for _ in range(streams)]
    try:
        while await asyncio.to_thread(served.metric, "chiasm_num_requests_running") != streams:
            for ended in (await asyncio.wait(readers, timeout=0.5))[0]:
                ended.result()
                raise RuntimeError(f"{streams} streams never ran at once")
        await asyncio.sleep(0.5)
        before = await asyncio.to_thread(served.counters)
        await asyncio.sleep(SECONDS)
        after = await asyncio.to_thread(served.counters)
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
        await target.close()
    seconds, busy, tokens, router = (now - then for now, then in zip(after, before, strict=True))
    while served.metric("chiasm_num_requests_running"):
        await asyncio.sleep(0.2)
    return (
        f"the device is {busy / seconds:.1%} busy, {tokens / seconds:.0f} tokens/s, "
        f"{tokens / router:.0f} for each second of the router's CPU time"
    )


def _median_ms(served: Served, work: Callable[[], object]) -> float:
    """Less the device's time."""

    def once() -> float:
        started = time.monotonic() - served.timeline.busy_seconds()
        work()
        return time.monotonic() - served.timeline.busy_seconds() - started

    return 1000 * statistics.median(once() for _ in range(PHOTOS))


def first_token(served: Served) -> str:
    url = f"data:image/jpeg;base64,{base64.b64encode(JPEG).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    body = json.dumps({"messages": messages, "max_tokens": 1, "cache_salt": "SALT"}).encode()

    def over_http() -> None:
        data = body.replace(b'"SALT"', b'"%b"' % os.urandom(8).hex().encode())
        urllib.request.urlopen(f"{served.url}/v1/chat/completions", data).close()

    with chiasm.Client(served.address) as client:

        def over_grpc() -> chiasm.Reply:
            return client.chat([chiasm.Image(JPEG)], max_tokens=1, cache_salt=os.urandom(8).hex())

        size = Size(*over_grpc().media[0].processed_size)
        grpc, http = _median_ms(served, over_grpc), _median_ms(served, over_http)
    decoding = _median_ms(
        served,
        lambda: resized_pixels(
            Image.open(io.BytesIO(JPEG)).convert("RGB"), size, Image.Resampling.BICUBIC
        ),
    )
    return (
        f"beyond the device's time and {decoding:.1f} ms of decoding, the first token takes "
        f"{grpc - decoding:.1f} ms over gRPC and {http - decoding:.1f} ms over HTTP"
    )


async def report(served: Served, counts: list[int]) -> None:
    print(f"simulated: a JPEG of {len(JPEG)} bytes: {first_token(served)}", flush=True)
    for streams, context in [*((n, CONTEXT) for n in counts), (max(counts), SHORT_CONTEXT)]:
        targets: dict[str, Target] = {
            "HTTP": OpenAITarget(served.url, None),
            "gRPC": GrpcTarget(served.address, {}),
        }
        for name, target in targets.items():
            result = await stream(served, target, streams, context)
            print(f"simulated: {name}, {streams} streams of {context}: {result}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 64, 256])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        with serving(Path(scratch)) as running:
            asyncio.run(report(running, options.streams))
