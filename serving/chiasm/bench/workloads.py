"""The five workloads."""

import asyncio
import io
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from PIL import Image

from chiasm.bench.report import Figures
from chiasm.bench.targets import Question, Target, Trace
from chiasm.samples import PHOTO
from chiasm_engine.errors import ChiasmError

PROMPT_LENGTH = "prompt with a photo (tokens)"

_DESCRIBE = "Describe this image in detail."
_QUESTIONS = (
    *("What is the main object?", "What colour is the sky?", "Is it day or night?"),
    *("How many towers are there?", "Are there any people?", "Where might this be?"),
    *("Name one source of light.", "Give this photo a title."),
)


class Inputs:
    """Photos and prompts that no server has seen, so that only `reask` finds a warm cache."""

    def __init__(self) -> None:
        self._random = random.Random()

    def photo(self) -> bytes:
        with Image.open(PHOTO) as whole:
            left, top, right, bottom = (self._random.uniform(0, 60) for _ in range(4))
            box = (left, top, whole.width - right, whole.height - bottom)
            whole.resize((640, 480), box=box).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    def about_photo(self, tokens: int) -> Question:
        return Question(_DESCRIBE, tokens, self.photo())

    def story(self, tokens: int) -> Question:
        number = self._random.randrange(10_000, 100_000)
        return Question(f"Story {number}: write a long story about a lighthouse keeper.", tokens)


async def _ask(target: Target, question: Question) -> Trace:
    trace = await target.ask(question)
    if trace.tokens != question.tokens:
        raise ChiasmError(
            f"{target.name} gave {trace.tokens} tokens instead of {question.tokens}, "
            "so its figures would not compare"
        )
    return trace


async def ask_all(target: Target, questions: Iterable[Question], clients: int) -> list[Trace]:
    remaining, traces = iter(questions), []

    async def client() -> None:
        for question in remaining:
            traces.append(await _ask(target, question))

    await asyncio.gather(*(client() for _ in range(clients)))
    return traces


async def throughput(target: Target, questions: Sequence[Question], clients: int) -> float:
    started = time.perf_counter()
    traces = await ask_all(target, questions, clients)
    return sum(trace.tokens for trace in traces) / (time.perf_counter() - started)


def first_token(traces: Sequence[Trace]) -> float:
    return statistics.median(trace.arrivals[0] - trace.sent for trace in traces)


async def warm_up(target: Target, inputs: Inputs) -> Figures:
    await _ask(target, inputs.story(8))
    return {PROMPT_LENGTH: (await _ask(target, inputs.about_photo(8))).prompt_tokens}


async def single(target: Target, inputs: Inputs) -> Figures:
    traces = await ask_all(target, [inputs.about_photo(64) for _ in range(5)], clients=1)
    gaps = ((t.arrivals[-1] - t.arrivals[0]) / (t.tokens - 1) for t in traces)
    return {
        "single: first token (s)": first_token(traces),
        "single: token gap (ms)": 1000 * statistics.median(gaps),
    }


async def batch(target: Target, inputs: Inputs) -> Figures:
    questions = [inputs.about_photo(64) for _ in range(16)]
    return {"batch (tokens/s)": await throughput(target, questions, clients=8)}


async def text(target: Target, inputs: Inputs) -> Figures:
    questions = [inputs.story(128) for _ in range(16)]
    return {"text (tokens/s)": await throughput(target, questions, clients=16)}


async def reask(target: Target, inputs: Inputs) -> Figures:
    photo = inputs.photo()
    traces = await ask_all(target, [Question(q, 16, photo) for q in _QUESTIONS], clients=1)
    return {"reask: first token (s)": first_token(traces[1:])}


async def mixed_streams(target: Target, inputs: Inputs) -> list[Trace]:
    """A stream that ends before the last photo does is followed by another, so all photos count."""

    answered = asyncio.Event()

    async def photos_arrive(questions: Sequence[Question]) -> None:
        try:
            await asyncio.sleep(0.5)  # the streams are under way by then
            await ask_all(target, questions, clients=1)
        finally:
            answered.set()

    def stories() -> Iterator[Question]:
        while not answered.is_set():
            yield inputs.story(256)

    streams, _ = await asyncio.gather(
        ask_all(target, stories(), clients=4),
        photos_arrive([inputs.about_photo(16) for _ in range(3)]),
    )
    return streams


def worst_gap(streams: Sequence[Trace]) -> Figures:
    gaps = (b - a for trace in streams for a, b in itertools.pairwise(trace.arrivals))
    return {"mixed: worst gap (s)": max(gaps, default=0.0)}


async def mixed(target: Target, inputs: Inputs) -> Figures:
    return worst_gap(await mixed_streams(target, inputs))


WORKLOADS: dict[str, Callable[[Target, Inputs], Awaitable[Figures]]] = {
    workload.__name__: workload for workload in (single, batch, text, reask, mixed)
}
