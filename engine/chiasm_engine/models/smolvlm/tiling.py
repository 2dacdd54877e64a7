"""How a picture becomes tiles: the crops row by row, and then a view of the whole.

The float arithmetic and the chain of resizes follow transformers' Pillow processor step for step,
because a pixel's difference in size, or one resize in place of two, changes the answer.
"""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, msgpack
from PIL.Image import Image

from chiasm_engine.models.family import Layout
from chiasm_engine.models.smolvlm.config import Options
from chiasm_engine.protocol import Pixels
from chiasm_engine.shapes import Size

PLACEHOLDER = "<image>"
_FENCE = "<fake_token_around_image>"
_LONGEST_EDGE_CAP = 4096


class Recipe(Struct, frozen=True, array_like=True):
    resized: Size
    canvas: Size  # whole tiles
    tile: int
    resample: int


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


def plan(size: Size, options: Options, resample: int, tile_tokens: int) -> Layout:
    tile = options.max_image_size.longest_edge
    resized = _fit_longest_edge(size, options.size.longest_edge) if options.do_resize else size
    canvas = _round_to_tiles(resized, tile) if options.do_image_splitting else Size(tile, tile)

    fill = PLACEHOLDER * tile_tokens
    text, tiles = f"{_FENCE}<global-img>{fill}{_FENCE}", 1
    if canvas != (tile, tile):
        rows, columns = range(1, canvas.height // tile + 1), range(1, canvas.width // tile + 1)
        lines = ("".join(f"{_FENCE}<row_{r}_col_{c}>{fill}" for c in columns) for r in rows)
        text, tiles = "\n".join([*lines, "", text]), len(rows) * len(columns) + 1
    recipe = msgpack.encode(Recipe(resized, canvas, tile, resample))
    return Layout(text, [tile_tokens] * tiles, canvas, recipe)


def cut_pixels(picture: Image, recipe: bytes, chunks: range) -> Iterator[Pixels]:
    how = msgpack.decode(recipe, type=Recipe)
    canvas = picture.resize(how.resized, how.resample).resize(how.canvas, how.resample)
    tile = how.tile
    for chunk in chunks:
        row, column = divmod(chunk, canvas.width // tile)
        if row * tile == canvas.height:
            view = canvas.resize((tile, tile), how.resample)
        else:
            view = canvas.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
        yield np.asarray(view)[None]
