"""Images whose samples are oddly scaled."""

import numpy as np
import pytest
from PIL import Image

from chiasm_engine.media.decoding import images
from tests.support.media import encoded


@pytest.mark.parametrize(("kind", "white"), [(np.int32, 255), (np.int32, 65535), (np.float32, 1)])
def test_greys_of_unstated_range_are_not_black(kind, white):
    ramp = np.arange(256).reshape(16, 16)
    levels = (ramp * white / 255).astype(kind)
    levels[-1, -1] *= 1.02 if white == 1 else 1
    seen = images.decode(encoded(Image.fromarray(levels), "TIFF"))
    assert np.array_equal(np.asarray(seen)[..., 0], ramp)
