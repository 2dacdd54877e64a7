"""Resizes to exactly the pixels that Pillow gives, with the native kernels where they apply."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from PIL import Image
from PIL.Image import Resampling

from chiasm_engine.config.shapes import Size
from chiasm_engine.kernels.native.library import ResizeArgs, best_library
from chiasm_engine.protocol.media import Pixels

Floats = npt.NDArray[np.float64]

_SIDES = range(32, 1 << 16)  # a side must fill a vector, and its weights must stay small
_DOWN, _ACROSS = 0, 1  # axes
_WEIGHT_BITS = 22
_STRIP_LINES = 128


def _bicubic(x: Floats) -> Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# How far each filter reaches, and its weight at a distance within that.
_FILTERS: dict[Resampling, tuple[int, Callable[[Floats], Floats]]] = {
    Resampling.BILINEAR: (1, lambda x: 1 - x),
    Resampling.BICUBIC: (2, _bicubic),
    Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


@functools.lru_cache(8)  # a video's frames all have one size
def _taps(inputs: int, outputs: int, resample: Resampling) -> tuple[npt.NDArray[np.int32], ...]:
    """For each output line, its first input line and the weights from there on."""
    (reach, weigh), step = _FILTERS[resample], inputs / outputs
    stretch = max(step, 1)
    count = min(int(np.ceil(2 * reach * stretch)), inputs)
    centres = (np.arange(outputs) + 0.5) * step
    firsts = (centres - reach * stretch + 0.5).astype(np.int32).clip(0, inputs - count)
    distances = abs(firsts[:, None] + np.arange(count) + 0.5 - centres[:, None]) / stretch
    weights = np.where(distances < reach, weigh(distances), 0)
    weights *= (1 << _WEIGHT_BITS) / weights.sum(1, keepdims=True)
    return firsts, (weights + np.copysign(0.5, weights)).astype(np.int32)


def _resize_axis(
    library: ctypes.CDLL, resample: Resampling, pixels: Pixels, axis: int, length: int
) -> Pixels:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError("native kernels resize only 8-bit RGB")
    if (inputs := pixels.shape[axis]) == length:
        return pixels
    pixels, shape = np.ascontiguousarray(pixels), list(pixels.shape)
    shape[axis] = length
    out, (firsts, weights) = np.empty(shape, np.uint8), _taps(inputs, length, resample)
    scratch = np.empty((pixels.shape[1], library.chiasm_lanes()), np.uint32)
    places = (array.ctypes.data for array in (pixels, out, firsts, weights, scratch))
    kernel = library.chiasm_resize_across if axis == _ACROSS else library.chiasm_resize_down
    kernel(ctypes.byref(ResizeArgs(*places, *pixels.shape[:2], *weights.shape)))
    return out


def _in_strips(
    resize: Callable[[Pixels, int, int], Pixels], image: Image.Image, axis: int, length: int
) -> Pixels:
    """Pillow's pixels can only be copied out, and a whole copy would double a large image."""
    width, height = image.size
    breadth = height if axis == _ACROSS else width
    out = np.empty((height, length, 3) if axis == _ACROSS else (length, width, 3), np.uint8)
    for start in range(0, breadth, _STRIP_LINES):
        first, end = min(start, breadth - _SIDES.start), min(start + _STRIP_LINES, breadth)
        box = (0, first, width, end) if axis == _ACROSS else (first, 0, end, height)
        place = out[first:end] if axis == _ACROSS else out[:, first:end]
        place[:] = resize(np.asarray(image.crop(box)), axis, length)
    return out


def resized_pixels(source: Image.Image | Pixels, size: Size, resample: Resampling) -> Pixels:
    """`source` is RGB. As an array it is `[height, width, 3]`, like the result, which may be it."""
    width, height = source.size if isinstance(source, Image.Image) else source.shape[1::-1]
    if (width, height) == size:
        return np.asarray(source)
    library = best_library()
    if not (library and resample in _FILTERS and all(n in _SIDES for n in (width, height, *size))):
        image = source if isinstance(source, Image.Image) else Image.fromarray(source)
        return np.asarray(image.resize(size, resample))

    resize = functools.partial(_resize_axis, library, resample)
    first, second = (_ACROSS, size.width), (_DOWN, size.height)
    # Each pass rounds, so their order shows in the pixels. This is Pillow's rule for it.
    if height - size.height > max(0, 2 * (width - size.width)):
        first, second = second, first
    if isinstance(source, Image.Image):
        return resize(_in_strips(resize, source, *first), *second)
    return resize(resize(source, *first), *second)
