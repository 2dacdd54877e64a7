"""The one way from a caller's conversation to a request that an engine can run."""

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import msgpack

from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs.chat_template import ChatTemplate
from chiasm_engine.inputs.conversation import ROLES, ChatRequest, Message
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.inputs.media_planner import MediaPlanner, PlannedMedia
from chiasm_engine.inputs.tokenizer import Tokenizer, require_unicode
from chiasm_engine.model import Model
from chiasm_engine.protocol import Chunk, GenerationRequest, MediaItem
from chiasm_engine.sampling import SamplingDefaults, prompt_too_long
from chiasm_engine.settings import IntakeSettings

# No token of any supported vocabulary is longer, so longer text is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 128


class Prepared(NamedTuple):
    request: GenerationRequest
    media: Sequence[PlannedMedia]  # parallel to `request.media`


def _check_messages(messages: Sequence[Message]) -> None:
    if not messages:
        raise InvalidRequestError("messages: there must be at least one")
    for index, message in enumerate(messages):
        if message.role not in ROLES:
            raise InvalidRequestError(
                f"messages[{index}].role: {message.role[:40]!r} is not one of {', '.join(ROLES)}"
            )
        for part in message.parts:
            if isinstance(part, str):
                require_unicode(part, f"messages[{index}]")


class Intake:
    """Does its work on threads and in decoder processes, so the event loop stays free."""

    def __init__(self, model: Model, decoders: DecoderPool, settings: IntakeSettings) -> None:
        self.tokenizer = tokenizer = Tokenizer(model.checkpoint, model.family)
        self._model = model
        self._fingerprint = model.fingerprint
        self._template = ChatTemplate(model.checkpoint, tokenizer)
        self._planner = MediaPlanner(model.family, decoders, settings)
        end_id = tokenizer.special_id(tokenizer.named_tokens.get("eos_token", ""))
        self._defaults = SamplingDefaults(model.checkpoint, end_id)

    async def prepare(self, chat: ChatRequest) -> Prepared:
        prompt_ids, items, media = await self._prompt(chat)
        sampling = self._defaults.resolve(chat.sampling, len(prompt_ids), self._model.max_len)
        request = GenerationRequest(self._fingerprint, prompt_ids, items, sampling, chat.cache_salt)
        return Prepared(request, media)

    async def count_tokens(self, chat: ChatRequest) -> int:
        prompt_ids, _, _ = await self._prompt(chat)
        return len(prompt_ids)

    async def _prompt(
        self, chat: ChatRequest
    ) -> tuple[list[int], tuple[MediaItem, ...], list[PlannedMedia]]:
        _check_messages(chat.messages)
        require_unicode(chat.cache_salt, "cache_salt")
        parts = [part for message in chat.messages for part in message.parts]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        if characters > _MOST_CHARACTERS_PER_TOKEN * self._model.max_len:
            raise prompt_too_long(f"over {self._model.max_len}", self._model.max_len)
        media_parts = [part for part in parts if not isinstance(part, str)]
        media = await self._planner.plan(media_parts, chat.processor_options)
        prompt_ids, items = await asyncio.to_thread(self._tokenize, chat, media)
        return prompt_ids, items, media

    def _tokenize(
        self, chat: ChatRequest, media: Sequence[PlannedMedia]
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        # A caller's text cannot spell a placeholder, so each one found stands for a media part.
        first, *rest = self._template.render(chat.messages).split(
            self._model.family.image_placeholder
        )
        if len(rest) != len(media):
            raise InvalidRequestError(
                "the chat template has no place for media in one of the roles"
            )
        expanded = (item.layout.text + text for item, text in zip(media, rest, strict=True))
        prompt_ids = self.tokenizer.encode(first + "".join(expanded))
        chunks = self._chunks(prompt_ids, [n for item in media for n in item.layout.chunk_tokens])
        items = tuple(
            MediaItem(
                self._key(item, chat.cache_salt),
                item.label,
                item.layout.recipe,
                tuple(next(chunks) for _ in item.layout.chunk_tokens),
            )
            for item in media
        )
        return prompt_ids, items

    def _chunks(self, prompt_ids: list[int], lengths: Sequence[int]) -> Iterator[Chunk]:
        placeholder = self.tokenizer.special_id(self._model.family.image_placeholder)
        end = 0
        for length in lengths:
            start = prompt_ids.index(placeholder or 0, end)
            yield Chunk(start, end := start + length)

    def _key(self, item: PlannedMedia, salt: str) -> bytes:
        identity = (self._fingerprint, salt, item.digest, item.layout.recipe)
        return hashlib.sha256(msgpack.encode(identity)).digest()
