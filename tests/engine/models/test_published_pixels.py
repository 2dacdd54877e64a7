"""Files of the sizes that people send, under published settings, against transformers' pixels."""

import numpy as np
import pytest
import transformers
from PIL import Image

from chiasm_engine.config.shapes import Size
from chiasm_engine.models.family import PlanContext
from tests.support.published import family_of
from tests.support.requirements import shared

SIZES = {"screenshot": (1080, 2400), "page": (1654, 2339), "photo": (2016, 1512), "icon": (45, 38)}
AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}


@pytest.fixture(params=SIZES)
def noise(request):
    width, height = SIZES[request.param]
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def our_pixels(folder, image, **options):
    family = family_of(folder)
    layout = family.plan_image(Size(*image.size), PlanContext(family.merge_options({}, options)))
    chunks = range(len(layout.chunk_tokens))
    return np.concatenate([*family.cut_pixels(lambda _: [image], layout.recipe, chunks)])


def test_smolvlm(real_weights, noise):
    folder = real_weights("HuggingFaceTB/SmolVLM-256M-Instruct")
    theirs = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)(noise, **AS_BYTES)
    assert np.array_equal(our_pixels(folder, noise), theirs.pixel_values[0].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("name", ["Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"])
@pytest.mark.parametrize("most", [1 << 24, 1_000_000])
def test_qwen(name, most, noise):
    folder = shared(f"models/published/{name}")
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    size = {"shortest_edge": processor.size.shortest_edge, "longest_edge": most}
    theirs, patch = processor(noise, size=size, **AS_BYTES), processor.patch_size
    _, rows, columns = theirs.image_grid_thw[0]
    patches = theirs.pixel_values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)
    frames = patches.transpose(5, 0, 2, 6, 1, 3, 7, 4).reshape(2, rows * patch, columns * patch, 3)
    assert np.array_equal(our_pixels(folder, noise, max_pixels=most), frames[:1])


def test_gemma(noise):
    folder = shared("models/published/gemma-4-E2B-it")
    processor = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
    theirs, patch = processor(noise, **AS_BYTES), processor.patch_size
    columns, rows = theirs.image_position_ids[0].max(0) + 1
    patches = theirs.pixel_values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
    whole = patches.transpose(0, 2, 1, 3, 4).reshape(1, rows * patch, columns * patch, 3)
    assert np.array_equal(our_pixels(folder, noise), whole)
