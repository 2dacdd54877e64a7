"""Which frames are seen, the size at which an image or a frame is seen, and its pixels."""

import math
from collections.abc import Iterator

from msgspec import Struct, msgpack
from PIL.Image import Resampling

from chiasm_engine.config.shapes import Size
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.models.family import PlanContext, ReadFrames, VideoSampling
from chiasm_engine.models.gemma4.config import TOKEN_BUDGETS
from chiasm_engine.models.resize import resized_pixels
from chiasm_engine.protocol.media import Pixels


class Recipe(Struct, frozen=True, array_like=True):
    size: Size
    resample: int


def fit_budget(size: Size, tokens: int, side: int) -> Size:
    """Scaled up or down to the area of that many tokens, and cut to whole tokens of `side`."""
    factor = math.sqrt(tokens * side**2 / (size.width * size.height))
    columns, rows = (math.floor(factor * length / side) for length in size)
    if not (columns and rows):  # a strip, one token across
        long = min(max(size) // min(size), tokens)
        columns, rows = (long, 1) if size.width > size.height else (1, long)
    return Size(columns * side, rows * side)


def fit_limits(size: Size, tokens: int, side: int, context: PlanContext) -> Size:
    """Moves through the budgets that the model was trained on until the part's limits are met."""
    least, most = context.min_pixels or 0, context.max_pixels or math.inf
    usual = fit_budget(size, tokens, side)
    sizes = [fit_budget(size, budget, side) for budget in TOKEN_BUDGETS]
    if allowed := [other for other in sizes if least <= math.prod(other) <= most]:
        return min(allowed, key=lambda other: abs(math.prod(other) - math.prod(usual)))
    if least > (largest := math.prod(sizes[-1])):
        raise InvalidRequestError(f"min_pixels: this model sees at most {largest} pixels of it")
    return fit_budget(size, max(1, int(most) // side**2), side)


def pick_frames(total: int, fps: float, sampling: VideoSampling, usual_count: int) -> list[int]:
    """Evenly spaced from the first. Their number ignores the length, unless a rate is named."""
    count = sampling.max_frames
    if not sampling.is_num_frames:
        by_rate = max(1, int(total / fps * sampling.fps))
        count = min(count, usual_count if sampling.is_default_fps else by_rate)
    count = min(count, total)
    return [frame * total // count for frame in range(count)]


def cut_pixels(read: ReadFrames, recipe: bytes, chunks: range) -> Iterator[Pixels]:
    how = msgpack.decode(recipe, type=Recipe)
    for frame in read(chunks):
        yield resized_pixels(frame, how.size, Resampling(how.resample))[None]
