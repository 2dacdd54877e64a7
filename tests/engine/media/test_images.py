"""Each awkward image against its plain twin."""

import asyncio
import base64
import io
import os
import re
import signal
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.media.decoding import images, pngs
from chiasm_engine.protocol.parts import ImagePart
from tests.support.media import data_url, encoded, image, png
from tests.support.stack import assert_twins, chat, fresh_salt, until

UPRIGHT = image(7)
GREY = UPRIGHT.convert("L")
RED = (255, 0, 0)
PQ, HLG = 16, 18


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def stored_as(orientation):
    """The pixels and the EXIF of a camera that was held this way."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    for turn in (None, *Image.Transpose):
        stored = UPRIGHT if turn is None else UPRIGHT.transpose(turn)
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(stored, exif=exif))))
        if shown.tobytes() == UPRIGHT.tobytes():
            return stored, exif
    raise AssertionError


def assert_equals(data, twin):
    assert images.upright_size(data) == twin.size
    assert images.decode(data).tobytes() == twin.convert("RGB").tobytes()


def assert_looks_like(data, twin):
    """For lossy formats, which no twin equals exactly."""
    assert images.upright_size(data) == twin.size
    difference = np.asarray(images.decode(data), float) - np.asarray(twin.convert("RGB"))
    assert np.abs(difference).mean() < 6


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_equals_the_upright_image(orientation):
    stored, exif = stored_as(orientation)
    assert_equals(encoded(stored, exif=exif), UPRIGHT)
    for kind in ("JPEG", "WEBP", "TIFF", "AVIF", "HEIF"):
        assert_looks_like(encoded(stored, kind, exif=exif.tobytes()), UPRIGHT)
    plain = encoded(stored)
    assert_looks_like(plain[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:], UPRIGHT)


def test_a_request_sees_the_image_upright_and_flattened(stack):
    stored, exif = stored_as(6)
    twin = UPRIGHT.copy()
    twin.paste(
        "white", mask=Image.fromarray((np.asarray(UPRIGHT) == UPRIGHT.getpixel((5, 5))).all(2))
    )
    answer = stack.ask(encoded(stored, exif=exif, transparency=UPRIGHT.getpixel((5, 5))))
    assert_twins(answer, stack.ask(encoded(twin)))
    assert answer.summary.media[0].original_size == UPRIGHT.size


def test_broken_metadata_is_ignored():
    # Turned by 180 degrees, beside a resolution that is text and cannot be written again.
    tags = struct.pack("<H HHII HHI4s I", 2, 0x112, 3, 1, 3, 0x11A, 2, 4, b"abc", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags
    assert_looks_like(encoded(UPRIGHT.rotate(180), "JPEG", exif=exif, dpi=(72, 72)), UPRIGHT)
    assert_looks_like(encoded(UPRIGHT, "JPEG", exif=b"Exif\0\0junk, not a TIFF header"), UPRIGHT)


def transparent_twins():
    alpha = image(8).convert("L")
    for base, mode in ((UPRIGHT, "RGBA"), (GREY, "LA")):
        seen = base.convert(mode)
        seen.putalpha(alpha)
        flat = Image.alpha_composite(Image.new("RGBA", base.size, "white"), seen.convert("RGBA"))
        yield pytest.param(encoded(seen), flat, id=mode)
    yield pytest.param(encoded(seen.convert("RGBA"), "WEBP", lossless=True), flat, id="WebP")
    yield pytest.param(encoded(seen.convert("RGBA"), "TIFF"), flat, id="TIFF")

    for base, kind in ((UPRIGHT.quantize(16), "PNG"), (UPRIGHT.quantize(16), "GIF"), (GREY, "PNG")):
        key, flat = base.getpixel((5, 5)), np.array(base.convert("RGB"))
        flat[np.asarray(base) == key] = 255
        data = encoded(base, kind, transparency=key)
        yield pytest.param(data, Image.fromarray(flat), id=f"keyed {base.mode} {kind}")
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    yield pytest.param(
        encoded(deep, transparency=key * 257), Image.fromarray(flat), id="keyed deep"
    )


def tall_twins():
    """A screenshot is flattened in several strips."""
    seen = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1100, 9, 4), np.uint8))
    for stored in (seen, seen.quantize(16)):
        flat = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), stored.convert("RGBA"))
        yield pytest.param(encoded(stored), flat, id=f"tall {stored.mode}")


def colour_twins():
    levels = np.asarray(GREY)
    deep = Image.fromarray(levels.astype(np.uint16) * 257)
    yield pytest.param(encoded(GREY), GREY, id="grey")
    yield pytest.param(encoded(deep), GREY, id="16-bit PNG")
    yield pytest.param(encoded(GREY.convert("1")), GREY.convert("1"), id="1-bit")
    yield pytest.param(encoded(UPRIGHT.convert("CMYK"), "TIFF"), UPRIGHT, id="CMYK")
    yield pytest.param(encoded(UPRIGHT, "BMP"), UPRIGHT, id="BMP")
    yield pytest.param(encoded(UPRIGHT, "WEBP", lossless=True), UPRIGHT, id="WebP")


@pytest.mark.parametrize(("data", "twin"), [*transparent_twins(), *tall_twins(), *colour_twins()])
def test_an_image_equals_its_8_bit_rgb_twin_on_white(data, twin):
    assert_equals(data, twin)


@pytest.mark.parametrize(
    ("depth", "colour_type", "key", "row", "seen"),
    [
        (1, 0, [0], b"\x40", [RED, (255,) * 3]),
        (2, 0, [1], b"\x60", [RED, (170,) * 3]),
        (4, 0, [5], b"\x5a", [RED, (170,) * 3]),
        (16, 0, [0x5555], b"\x55\x55\x55\x56", [RED, (85,) * 3]),
        (16, 2, [0x1122] * 3, b"\x11\x22" * 5 + b"\x11\x23", [RED, (17,) * 3]),
        (16, 2, [0x11] * 3, b"\0\x11" * 3 + b"\x11\x11" * 3, [RED, (17,) * 3]),
    ],
)
def test_a_colour_key_hides_exactly_its_colour_at_any_depth(depth, colour_type, key, row, seen):
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        png_chunk(*chunk)
        for chunk in (
            (b"IHDR", struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)),
            (b"tRNS", struct.pack(f">{len(key)}H", *key)),
            (b"IDAT", zlib.compress(b"\0" + row)),
            (b"IEND", b""),
        )
    )
    flat = images.decode(data, background=RED)
    assert [flat.getpixel((x, 0)) for x in range(2)] == seen


def hdr_signal(picture, transfer):
    """The same light in BT.2020, on BT.2100's curve, with white at BT.2408's level."""
    srgb = np.asarray(picture) / 255
    light = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light = light @ np.transpose(to_bt2020)
    if transfer == PQ:
        power = (light * 203 / 10000) ** 0.1593
        return ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438
    scene = light * 0.265
    upper = 0.17883 * np.log(np.maximum(12 * scene - 0.28467, 1e-9)) + 0.55991
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize("transfer", [PQ, HLG], ids=["PQ", "HLG"])
def test_an_hdr_still_looks_like_its_sdr_twin(transfer):
    twin = image(7, 48, 600)  # more than one strip
    levels = hdr_signal(twin, transfer)
    coarse = Image.fromarray((levels * 255).round().astype(np.uint8))
    assert np.abs(np.asarray(coarse, float) - np.asarray(twin)).mean() > 15

    plain = encoded(coarse)
    tag = png_chunk(b"cICP", bytes([9, transfer, 0, 1]))
    assert_looks_like(plain[:33] + tag + plain[33:], twin)

    avif = encoded(coarse, "AVIF", quality=95, speed=10)
    at = avif.index(b"colrnclx") + 8
    assert_looks_like(avif[:at] + struct.pack(">HH", 9, transfer) + avif[at + 4 :], twin)

    deep = pillow_heif.from_bytes("RGB;16", twin.size, (levels * 65535).astype("<u2").tobytes())
    codes = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    deep.save(file := io.BytesIO(), quality=90, **codes)
    assert_looks_like(file.getvalue(), twin)


@pytest.mark.parametrize(
    ("kind", "options", "trailer"),
    [
        ("JPEG", {}, 2),
        ("JPEG", {"progressive": True}, 2),
        ("JPEG", {"restart_marker_rows": 1}, 2),
        ("PNG", {}, 12),
        ("GIF", {}, 1),
    ],
    ids=str,
)
def test_a_file_may_lack_its_trailer_but_none_of_its_pixels(kind, options, trailer):
    data = encoded(UPRIGHT, kind, **options)
    for missing in (1, trailer):
        assert_equals(data[:-missing], images.decode(data))
    # Between two scans or two rows, no decoder is left in the middle of anything.
    tidy = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in (*tidy, *range(50, len(data) - 25, len(data) // 20)):
        with pytest.raises(
            (InvalidRequestError, OSError), match=r"(?i)truncated|damaged|cannot load"
        ):
            images.decode(data[:length])


def test_a_png_may_end_inside_the_comment_that_follows_its_pixels():
    assert_equals(encoded(UPRIGHT)[:-12] + png_chunk(b"tEXt", b"Comment\0a long one")[:-9], UPRIGHT)


def test_a_200_megapixel_phone_photo_is_within_the_default_limits(stack):
    small = encoded(UPRIGHT, "JPEG")
    header = small.replace(struct.pack(">HH", 72, 96), struct.pack(">HH", 12288, 16384), 1)
    assert stack.prepare(chat(header)).media[0].original_size == (16384, 12288)


def test_a_cmyk_jpeg_is_not_inverted():
    assert_looks_like(encoded(UPRIGHT.convert("CMYK"), "JPEG"), UPRIGHT)


@pytest.mark.parametrize("kind", images.FORMATS)
def test_the_bytes_decide_the_format(stack, kind):
    data = encoded(UPRIGHT, kind)
    mislabelled = ImagePart(data_url(data, "text/plain"), label="part")
    assert_twins(stack.ask(mislabelled), stack.ask(encoded(images.decode(data))))


@pytest.mark.parametrize("size", [(22, 3), (1, 1), (3, 3), (690, 15420), (4200, 20)], ids=str)
@pytest.mark.parametrize("resize", [True, False])
def test_extreme_shapes_are_answered(stack, size, resize):
    options = {"do_resize": resize, "do_image_splitting": max(size) < 5000 or resize}
    answer = stack.ask(encoded(image(1, *size), "BMP"), options=options)
    assert answer.summary.media[0].original_size == size
    assert len(answer.token_ids) == 12


def test_every_spelling_of_base64_is_the_same_cache_entry(stack):
    data = next(d for d in map(png, range(99)) if len(d) % 3)
    padded, salt = base64.b64encode(data).decode(), fresh_salt()
    first = stack.ask(data, salt=salt)
    encoded_chunks = stack.encoder.stats.chunks_encoded
    for url in (
        f"data:image/png;base64,{padded.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"DATA:image/png;charset=utf-8;BASE64,{padded.replace('+', '%2B').replace('=', '%3D')}",
    ):
        assert_twins(stack.ask(ImagePart(url, label="part"), salt=salt), first)
    assert stack.encoder.stats.chunks_encoded == encoded_chunks


def png_declaring(width, height):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(b"\0" * 99))


def truncated_files():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8))
    for kind in images.FORMATS:
        data = encoded(noise, kind)
        yield pytest.param(
            data[: len(data) * 2 // 3], "damaged|truncated|cannot be decoded", id=kind
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *truncated_files(),
        pytest.param(b"", "the file is empty", id="empty"),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image in a supported", id="PostScript"),
        pytest.param(png_declaring(90000, 90000), "90000x90000.*--max-image-pixels", id="bomb"),
        pytest.param("data:image/png;base64,@@@@", "not valid base64", id="base64"),
        pytest.param("photo.jpg", "URL", id="not a URL"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_the_next_is_answered(stack, source, message):
    with pytest.raises(InvalidRequestError, match=f"^second part: .*({message})"):
        stack.ask(png(1), ImagePart(source, label="second part"))
    assert len(stack.ask(png(1)).token_ids) == 12
    stack.run(until(stack.is_idle))


def test_the_number_of_images_is_limited(new_stack, miniature):
    stack = new_stack(miniature, limit_mm_per_prompt={"image": 2})
    with pytest.raises(InvalidRequestError, match=r"3 .* limit is 2 \(--limit-mm-per-prompt"):
        stack.ask(png(1), png(2), png(3))
    assert len(stack.ask(png(1), png(2)).summary.media) == 2


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "crashed"), ("hang", "no progress for 3 s")]
)
def test_a_decoder_that_crashes_or_hangs_costs_one_request(new_stack, miniature, fault, message):
    stack = new_stack(miniature, media_decode_timeout=3)
    pool = stack.decoders
    limit, pool._timeout = pool._timeout, 120  # a busy machine may take longer to start a decoder
    stack.ask(png(1))
    (pid,) = stack.decoders.pids
    os.kill(pid, signal.SIGSTOP)

    async def scenario():
        pool._timeout = limit if fault == "hang" else 120
        victim = asyncio.create_task(stack.complete(chat(png(2))))
        await until(lambda: pool._busy)
        pool._timeout = 120
        assert len((await stack.complete(chat(png(3)))).token_ids) == 12
        if fault == "crash":
            os.kill(pid, signal.SIGSEGV)
            os.kill(pid, signal.SIGCONT)
        with pytest.raises(InvalidRequestError, match=message):
            await victim

    stack.run(scenario())
    assert pid not in stack.decoders.pids
    assert len(stack.ask(png(2)).token_ids) == 12


@pytest.mark.parametrize(
    ("limits", "size"),
    [
        ({}, (640, 512)),
        ({"detail": "high"}, (640, 512)),
        ({"detail": "low"}, (576, 448)),
        ({"max_pixels": 64 * 64 * 7}, (128, 128)),
        ({"max_pixels": 1}, (64, 64)),
        ({"min_pixels": 500_000}, (832, 640)),
    ],
    ids=str,
)
def test_each_image_may_have_its_own_resolution(stack, limits, size):
    request = chat(ImagePart(png(1), **limits), png(1), options={"size": {"longest_edge": 640}})
    sizes = [item.layout.processed_size for item in stack.prepare(request).media]
    assert sizes == [size, (640, 512)]


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (ImagePart(png(1), detail="tiny"), {}, "detail: unsupported value 'tiny'"),
        (ImagePart(png(1), min_pixels=9, max_pixels=8), {}, "min_pixels is more than max_pixels"),
        (
            ImagePart(png_declaring(100_000_000, 1)),
            {"do_resize": False},
            "would make 1562501 tiles",
        ),
    ],
)
def test_impossible_resolutions_are_refused(stack, part, options, message):
    with pytest.raises(InvalidRequestError, match=f"^the part: .*{message}"):
        stack.ask(part, options=options)


def test_an_agents_old_screenshots_are_neither_decoded_nor_encoded_again(
    new_stack, miniature, monkeypatch
):
    stack, decoded = new_stack(miniature), []
    pixels = stack.decoders.pixels
    monkeypatch.setattr(stack.decoders, "pixels", lambda *job: decoded.append(job) or pixels(*job))
    for newest in range(1, 9):  # the history grows to five, and then slides
        window = [png(seed) for seed in range(max(0, newest - 5), newest)]
        answer = stack.ask(*(part for shot in window for part in (shot, "What next?")))
        assert (len(decoded), stack.encoder.stats.chunks_encoded) == (newest, 5 * newest)
    cold = stack.ask(*(part for shot in window for part in (shot, "What next?")), salt="cold")
    assert_twins(answer, cold)


@pytest.mark.parametrize("whole", [png(1), png(1)[:-12]], ids=["ended", "unended"])
def test_the_padding_after_a_png_is_not_walked(whole):
    padded = whole + bytes(12_000)
    assert list(pngs._chunks(padded)) == list(pngs._chunks(png(1)))
    assert_equals(padded, image(1))
