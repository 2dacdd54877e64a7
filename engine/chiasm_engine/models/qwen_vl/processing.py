"""Which frames are seen, the size at which an image or a frame is seen, and its pixels."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, msgpack
from PIL.Image import Resampling

from chiasm_engine.config.shapes import Size
from chiasm_engine.models.family import ReadFrames, VideoSampling
from chiasm_engine.models.resize import resized_pixels
from chiasm_engine.protocol.media import Pixels


class Recipe(Struct, frozen=True, array_like=True):
    size: Size
    frames: int
    frames_per_chunk: int
    times: tuple[int, ...]  # here so that they enter the cache key


def pick_frames(
    total: int, fps: float, sampling: VideoSampling, per_chunk: int, fewest: int
) -> list[int]:
    """Whole chunks of frames, evenly spaced from the first."""
    if sampling.is_num_frames:
        count = round(sampling.max_frames / per_chunk) * per_chunk
    else:
        count = int(min(max(total / fps * sampling.fps, fewest), sampling.max_frames))
    count = max(1, min(count, total) // per_chunk * per_chunk)
    # The reference rounds each place to fp32 before it truncates it.
    places = (np.arange(count) * (total / count)).astype(np.float32)
    return [min(int(place), total - 1) for place in places]


def fit_area(size: Size, unit: int, least: int, most: int, frames: int = 1) -> Size:
    """Whole units a side, near the same shape, within the areas where one unit a side allows.

    The areas are those of that many frames together.
    """
    area = frames * size.width * size.height
    sides = [round(side / unit) * unit for side in size]
    if frames * math.prod(sides) > most:
        shrink = math.sqrt(area / most)
        sides = [math.floor(side / shrink / unit) * unit for side in size]
    elif frames * math.prod(sides) < least:
        grow = math.sqrt(least / area)
        sides = [math.ceil(side * grow / unit) * unit for side in size]
    sides = [max(unit, side) for side in sides]
    if max(size) > 200 * min(size):  # the reference refuses these, so we are free to obey `most`
        longest = max(unit, most // frames // min(sides) // unit * unit)
        sides = [min(side, longest) for side in sides]
    return Size(*sides)


def cut_pixels(read: ReadFrames, recipe: bytes, chunks: range) -> Iterator[Pixels]:
    """A chunk with too few frames, like an image's, is left short: the encoder repeats the last."""
    how = msgpack.decode(recipe, type=Recipe)
    step = how.frames_per_chunk
    frames = read(range(chunks.start * step, min(chunks.stop * step, how.frames)))
    resized = (resized_pixels(frame, how.size, Resampling.BICUBIC) for frame in frames)
    while group := list(itertools.islice(resized, step)):
        yield np.stack(group) if len(group) > 1 else group[0][None]
