import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import ExifTags, Image, ImageOps

from chiasm.client.prompts import build_request
from chiasm.samples import PHOTO


def sent(picture):
    return build_request(picture, {}).messages[0].parts[0].image.data


def test_one_unloaded_picture_may_be_in_many_requests_at_once():
    expected = sent(Image.open(PHOTO))
    with ThreadPoolExecutor(4) as threads:
        for _ in range(5):
            assert set(threads.map(sent, [Image.open(PHOTO)] * 4)) == {expected}


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF")])
def test_a_picture_keeps_its_orientation(mode, kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new(mode, (20, 10)).save(file := io.BytesIO(), kind, exif=exif, compression="tiff_lzw")
    received = Image.open(io.BytesIO(sent(Image.open(file))))
    assert ImageOps.exif_transpose(received).size == (10, 20)
