"""How an image becomes chunks: a view of the whole, and then each row of tiles."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, msgpack
from PIL import Image

from chiasm_engine.config.shapes import Size
from chiasm_engine.models.family import PlanContext, ReadFrames
from chiasm_engine.models.resize import resized_pixels
from chiasm_engine.protocol.media import Pixels

_MOST_TILED_IMAGES = 2
_PADDING_GREY = (127, 127, 127)


class Recipe(Struct, frozen=True, array_like=True):
    canvas: Size
    tile: int


def choose_canvas(size: Size, candidates: Sequence[Size], tile: int, context: PlanContext) -> Size:
    """The one that keeps the most of the image's pixels, and then the smallest."""
    if context.images > _MOST_TILED_IMAGES:
        return Size(tile, tile)
    small = [c for c in candidates if math.prod(c) <= (context.max_pixels or math.inf)]
    least = min(context.min_pixels or 0, max(map(math.prod, small), default=0))

    def rank(canvas: Size) -> tuple[int, int]:
        scale = min(canvas.width / size.width, canvas.height / size.height)
        kept = min(int(size.width * scale) * int(size.height * scale), math.prod(size))
        return -kept, math.prod(canvas)

    return min((c for c in small if math.prod(c) >= least), key=rank, default=Size(tile, tile))


def placement(size: Size, canvas: Size) -> tuple[int, int, int, int]:
    """Left, top, width and height of the image when it is centred and just fits."""
    width, height = canvas
    if size.width / size.height > width / height:
        height = max(1, round(size.height / size.width * width))
    else:
        width = max(1, round(size.width / size.height * height))
    return round((canvas.width - width) / 2), round((canvas.height - height) / 2), width, height


def _padded(image: Image.Image, canvas: Size) -> Pixels:
    left, top, width, height = placement(Size(*image.size), canvas)
    padded = np.full((canvas.height, canvas.width, 3), _PADDING_GREY, np.uint8)
    inner = resized_pixels(image, Size(width, height), Image.Resampling.BICUBIC)
    padded[top : top + height, left : left + width] = inner
    return padded


def cut_pixels(read: ReadFrames, recipe: bytes, chunks: range) -> Iterator[Pixels]:
    how = msgpack.decode(recipe, type=Recipe)
    (image,), tile = read(range(1)), how.tile
    if 0 in chunks:
        yield _padded(image, Size(tile, tile))[None]
    if rows := range(max(chunks.start, 1) - 1, chunks.stop - 1):
        tiles = _padded(image, how.canvas).reshape(-1, tile, how.canvas.width // tile, tile, 3)
        yield from (tiles[row].transpose(1, 0, 2, 3) for row in rows)
