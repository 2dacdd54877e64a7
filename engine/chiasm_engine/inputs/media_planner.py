"""Plans each media part from its header and a digest of its bytes, without decoding a pixel."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs.conversation import Picture
from chiasm_engine.inputs.decoding import jobs
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.inputs.sources import read_source
from chiasm_engine.models.family import Family, Layout
from chiasm_engine.settings import IntakeSettings
from chiasm_engine.shapes import Size

DEFAULT_ITEM_LIMITS = {"image": 256}


class PlannedMedia(NamedTuple):
    label: str
    data: bytes
    digest: bytes
    original_size: Size
    layout: Layout


def _read(source: bytes | str) -> tuple[bytes, bytes]:
    if not (data := read_source(source)):
        raise InvalidRequestError("the file is empty")
    return data, hashlib.sha256(data).digest()


class MediaPlanner:
    def __init__(self, family: Family, decoders: DecoderPool, settings: IntakeSettings) -> None:
        self._family = family
        self._decoders = decoders
        self._settings = settings

    async def plan(
        self, parts: Sequence[Picture], options: Mapping[str, Any]
    ) -> list[PlannedMedia]:
        options = {**self._settings.mm_processor_kwargs, **options}
        self._family.check_options(options)
        limit = self._settings.limit_mm_per_prompt.get("image", DEFAULT_ITEM_LIMITS["image"])
        if len(parts) > limit:
            raise InvalidRequestError(
                f"{parts[limit].label}: the request has {len(parts)} pictures, "
                f"and the limit is {limit} (--limit-mm-per-prompt)"
            )
        planned = []
        for part in parts:
            try:
                planned.append(await self._plan_picture(part, options))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{part.label}: {error}") from error
        return planned

    async def _plan_picture(self, part: Picture, options: Mapping[str, Any]) -> PlannedMedia:
        data, digest = await asyncio.to_thread(_read, part.source)
        size = (await self._decoders.probe(jobs.ProbePicture(), data, jobs.PictureHeader)).size
        if size.width * size.height > (limit := self._settings.max_image_pixels):
            raise InvalidRequestError(
                f"the picture has {size.width}x{size.height} pixels, "
                f"and the limit is {limit} (--max-image-pixels)"
            )
        layout = self._family.plan_picture(size, options)
        return PlannedMedia(part.label, data, digest, size, layout)
