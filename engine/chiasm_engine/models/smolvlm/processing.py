"""How an image becomes tiles: the crops row by row, and then a view of the whole.

The float arithmetic and the chain of resizes follow transformers' Pillow processor step for step,
because a pixel's difference in size, or one resize in place of two, changes the answer.
"""

import datetime
import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, msgpack
from num2words import num2words
from PIL.Image import Resampling

from chiasm_engine.config.shapes import Size
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.models.family import Layout, PlanContext, ReadFrames, VideoSampling, VideoTiming
from chiasm_engine.models.resize import resized_pixels
from chiasm_engine.models.smolvlm.config import Options
from chiasm_engine.protocol.media import Pixels

PLACEHOLDER = "<image>"
_FENCE = "<fake_token_around_image>"
_WHOLE = f"{_FENCE}<global-img>{PLACEHOLDER}{_FENCE}"
_LONGEST_EDGE_CAP = 4096
_MOST_TILES = 1024  # far past any context, and it keeps planning quick
_SKIPPED_SECONDS = 1


class Recipe(Struct, frozen=True, array_like=True):
    resized: Size
    canvas: Size  # whole tiles
    tile: int
    resample: int
    is_video: bool = False


def _oriented(long: int, short: int, like: Size) -> Size:
    return Size(long, short) if like.width >= like.height else Size(short, long)


def _short_side(size: Size, long: int) -> int:
    aspect = size.width / size.height
    return int(long / aspect if size.width >= size.height else long * aspect)


def _fit_longest_edge(size: Size, edge: int) -> Size:
    short = _short_side(size, edge)
    size = _oriented(edge, max(1, short + short % 2), size)
    if max(size) > _LONGEST_EDGE_CAP:
        size = _oriented(_LONGEST_EDGE_CAP, max(1, _short_side(size, _LONGEST_EDGE_CAP)), size)
    return size


def _round_to_tiles(size: Size, tile: int) -> Size:
    long = math.ceil(max(size) / tile) * tile
    return _oriented(long, max(1, math.ceil(_short_side(size, long) / tile)) * tile, size)


def _within_limits(size: Size, resized: Size, tile: int, context: PlanContext) -> Size:
    """Moves the long edge a tile at a time until the canvas meets the part's own pixel limits."""

    def area(candidate: Size) -> int:
        return math.prod(_round_to_tiles(candidate, tile))

    edge = max(_round_to_tiles(resized, tile))
    while area(resized) < (context.min_pixels or 0) and edge < _LONGEST_EDGE_CAP:
        resized = _fit_longest_edge(size, edge := edge + tile)
    edge = min(edge, _LONGEST_EDGE_CAP + tile)
    while area(resized) > (context.max_pixels or math.inf) and edge > tile:
        resized = _fit_longest_edge(size, edge := edge - tile)
    return resized


def plan_image(
    size: Size, options: Options, context: PlanContext, resample: int, tile_tokens: int
) -> Layout:
    tile = options.max_image_size.longest_edge
    resized = _fit_longest_edge(size, options.size.longest_edge) if options.do_resize else size
    canvas = Size(tile, tile)
    if options.do_image_splitting:
        resized = _within_limits(size, resized, tile, context)
        canvas = _round_to_tiles(resized, tile)

    text, tiles = _WHOLE, 1
    if canvas != (tile, tile):
        rows, columns = range(1, canvas.height // tile + 1), range(1, canvas.width // tile + 1)
        if (tiles := len(rows) * len(columns) + 1) > _MOST_TILES:
            raise InvalidRequestError(f"the image would make {tiles} tiles; let it be resized")
        lines = ("".join(f"{_FENCE}<row_{r}_col_{c}>{PLACEHOLDER}" for c in columns) for r in rows)
        text = "\n".join([*lines, "", _WHOLE])
    recipe = msgpack.encode(Recipe(resized, canvas, tile, resample))
    return Layout(text, [tile_tokens] * tiles, canvas, recipe)


def _seconds(total: int, fps: float) -> float:
    return round(total / fps, 9)  # 30,000 frames at 29.97 fps are 1,001 s, and not a hair less


def pick_frames(total: int, fps: float, sampling: VideoSampling) -> list[int]:
    """Evenly spaced from the first to the last. A long video loses a second at each end."""
    seconds, first, last = _seconds(total, fps), 0, total - 1
    count = max(1, min(round(sampling.fps * seconds), sampling.max_frames))
    # The reference multiplies here where one would divide.
    if seconds - 2 * _SKIPPED_SECONDS > sampling.max_frames * sampling.fps:
        skipped = _SKIPPED_SECONDS * fps
        if int(skipped) < (end := min(int(total - skipped), last)):
            first, last = int(skipped), end
    return list(np.unique(np.linspace(first, last, count, dtype=int)).tolist())


def plan_video(
    size: Size, timing: VideoTiming, edge: int, tile: int, resample: int, tile_tokens: int
) -> Layout:
    """One tile a frame, in the words that the model was trained on."""
    frames = len(timing.indices)
    length = datetime.timedelta(seconds=int(_seconds(timing.total, timing.fps)))
    text = (
        f"You are provided the following series of {num2words(frames)} frames "
        f"from a {length} [H:MM:SS] video.\n"
    )
    for index in timing.indices:
        minutes, seconds = divmod(int(index / timing.fps), 60)
        text += f"\nFrame from {minutes:02d}:{seconds:02d}:{_WHOLE}"
    canvas = Size(tile, tile)
    recipe = Recipe(_fit_longest_edge(size, edge), canvas, tile, resample, is_video=True)
    return Layout(text + "\n\n", [tile_tokens] * frames, canvas, msgpack.encode(recipe))


def cut_pixels(read: ReadFrames, recipe: bytes, chunks: range) -> Iterator[Pixels]:
    how = msgpack.decode(recipe, type=Recipe)
    tile, resample = how.tile, Resampling(how.resample)
    for frame in read(chunks if how.is_video else range(1)):
        canvas = resized_pixels(resized_pixels(frame, how.resized, resample), how.canvas, resample)
        for chunk in [0] if how.is_video else chunks:
            row, column = divmod(chunk, how.canvas.width // tile)
            left, top = column * tile, row * tile
            if top == how.canvas.height:
                yield resized_pixels(canvas, Size(tile, tile), resample)[None]
            else:
                yield canvas[None, top : top + tile, left : left + tile].copy()
