"""OpenAI's request bodies. A field that is not listed here is refused by name, never dropped."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from chiasm.fronts.openai_parts import Body, Part, conversation_part, count_parts
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs import conversation
from chiasm_engine.validation import explain

# Fields of features that are not served, which clients nevertheless send empty.
NoEntries = Annotated[list[Any], Meta(max_length=0)] | None


class Message(Body):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None  # no supported template shows it
    # Clients send an earlier reply back as they received it.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: NoEntries = None
    tool_calls: NoEntries = None


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class TextFormat(Body):
    type: Literal["text"]


class ChatBody(Body):
    messages: list[Message]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    stop: str | list[str] | None = None
    return_token_ids: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    # `Sampling` checks the ranges of these.
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    # Accepted only with the value that changes nothing.
    n: Literal[1] | None = None
    response_format: TextFormat | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=0)] | None = None
    tools: NoEntries = None
    tool_choice: Literal["none"] | None = None
    # These never change an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    parallel_tool_calls: Any = None


_SAMPLING_FIELDS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"),
)
_chat_decoder = msgspec.json.Decoder(ChatBody)


def parse_chat(body: bytes | bytearray) -> ChatBody:
    try:
        return _chat_decoder.decode(body)
    except msgspec.MsgspecError as error:
        raise InvalidRequestError(explain(error)) from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError("the body is not UTF-8, or is nested too deeply") from error


def _message(message: Message, label: str) -> conversation.Message:
    role = "system" if message.role == "developer" else message.role
    if isinstance(message.content, str):
        return conversation.Message(role, [message.content])
    parts = enumerate(message.content or ())
    return conversation.Message(
        role, [conversation_part(p, f"{label}.content[{i}]") for i, p in parts]
    )


def chat_request(body: ChatBody) -> conversation.ChatRequest:
    conversation.check_part_count(len(body.messages))
    conversation.check_part_count(sum(1 + count_parts(m.content) for m in body.messages))
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs: it needs logprobs to be true")
    sampling = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
    sampling["stop"] = [body.stop] if isinstance(body.stop, str) and body.stop else body.stop or ()
    sampling["top_logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    return conversation.ChatRequest(
        [_message(message, f"messages[{i}]") for i, message in enumerate(body.messages)],
        sampling,
        body.mm_processor_kwargs or {},
        body.cache_salt or "",
    )
