import base64
import io

import numpy as np
from PIL import Image


def picture(seed, width=96, height=72):
    """Smooth colours with no symmetry, different for each seed."""
    corners = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(seed, width=96, height=72):
    return encoded(picture(seed, width, height))


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
