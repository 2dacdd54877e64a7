"""The one way from a caller's conversation to a request that an engine can run."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack

from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs.chat_template import ChatTemplate
from chiasm_engine.inputs.conversation import ROLES, ChatRequest, Message
from chiasm_engine.inputs.decoding.pool import DecoderPool
from chiasm_engine.inputs.media_bytes import ReadUrl
from chiasm_engine.inputs.media_planner import MediaPlanner, PlannedMedia
from chiasm_engine.inputs.tokenizer import Tokenizer, any_of, require_unicode
from chiasm_engine.model import Model
from chiasm_engine.protocol import Chunk, GenerationRequest, MediaItem
from chiasm_engine.sampling import SamplingDefaults, prompt_too_long
from chiasm_engine.settings import IntakeSettings

# No token of any supported vocabulary is longer, so longer text is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 128
_LONGEST_SALT = 1024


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


class _Prompt(NamedTuple):
    ids: list[int]  # with one placeholder for each chunk
    media: list[PlannedMedia]

    @property
    def length(self) -> int:
        chunks = (tokens for item in self.media for tokens in item.layout.chunk_tokens)
        return len(self.ids) + sum(tokens - 1 for tokens in chunks)


class Intake:
    """Does its work on threads and in decoder processes, so the event loop stays free."""

    def __init__(
        self, model: Model, decoders: DecoderPool, read_url: ReadUrl, settings: IntakeSettings
    ) -> None:
        self.tokenizer = tokenizer = Tokenizer(model.checkpoint, model.family)
        self._max_len = model.max_len
        self._fingerprint = model.fingerprint
        self._template = ChatTemplate(model, tokenizer)
        self._planner = MediaPlanner(model, decoders, read_url, settings)
        self._placeholder = any_of(model.family.placeholders)
        self._placeholder_ids = set(map(tokenizer.special_id, model.family.placeholders))
        end_id = tokenizer.special_id(tokenizer.named_tokens.get("eos_token", ""))
        self._defaults = SamplingDefaults(model.checkpoint, end_id)

    async def prepare(self, chat: ChatRequest) -> Prepared:
        prompt = await self._prompt(chat)
        sampling = self._defaults.resolve(chat.sampling, prompt.length, self._max_len)
        ids, items = self._expand(prompt, chat.cache_salt) if prompt.media else (prompt.ids, ())
        request = GenerationRequest(self._fingerprint, ids, items, sampling, chat.cache_salt)
        return Prepared(request, prompt.media)

    async def count_tokens(self, chat: ChatRequest) -> int:
        return (await self._prompt(chat)).length

    async def _prompt(self, chat: ChatRequest) -> _Prompt:
        _check_messages(chat.messages)
        require_unicode(chat.cache_salt, "cache_salt")
        if len(chat.cache_salt) > _LONGEST_SALT:
            raise InvalidRequestError(f"cache_salt: at most {_LONGEST_SALT} characters are allowed")
        parts = [part for message in chat.messages for part in message.parts]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        if characters > _MOST_CHARACTERS_PER_TOKEN * self._max_len:
            raise prompt_too_long(f"over {self._max_len}", self._max_len)
        media_parts = [part for part in parts if not isinstance(part, str)]
        planned = await self._planner.plan(media_parts, chat.processor_options)
        return await asyncio.to_thread(self._tokenize, chat.messages, planned)

    def _tokenize(self, messages: Sequence[Message], planned: list[list[PlannedMedia]]) -> _Prompt:
        # A document stands in the conversation once for each of its pages.
        counts = map(len, planned)
        messages = [
            Message(
                m.role,
                [p for p in m.parts for _ in range(1 if isinstance(p, str) else next(counts))],
            )
            for m in messages
        ]
        media = [item for items in planned for item in items]
        # A caller's text cannot spell a placeholder, so each one found stands for an item.
        first, *rest = self._placeholder.split(self._template.render(messages))[::2]
        if len(rest) != len(media):
            raise InvalidRequestError(
                "the chat template has no place for media in one of the roles"
            )
        texts = (item.layout.text + text for item, text in zip(media, rest, strict=True))
        if not (ids := self.tokenizer.encode(first + "".join(texts))):
            raise InvalidRequestError("messages: the prompt is empty")
        return _Prompt(ids, media)

    def _expand(self, prompt: _Prompt, salt: str) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Gives each embedding its position, and records the positions."""
        places = (at for at, token in enumerate(prompt.ids) if token in self._placeholder_ids)
        ids: list[int] = []
        items, copied = [], 0
        for media in prompt.media:
            layout, chunks = media.layout, []
            for tokens, place in zip(layout.chunk_tokens, places, strict=False):
                ids += prompt.ids[copied:place] + [prompt.ids[place]] * tokens
                chunks.append(Chunk(len(ids) - tokens, len(ids)))
                copied = place + 1
            identity = (self._fingerprint, salt, media.digest, media.selection, layout.recipe)
            key = hashlib.sha256(msgpack.encode(identity)).digest()
            items.append(
                MediaItem(
                    key, media.label, layout.recipe, tuple(chunks), media.selection, layout.grid
                )
            )
        return ids + prompt.ids[copied:], tuple(items)
