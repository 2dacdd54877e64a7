"""From plain Python values to the proto's request."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import PIL.Image

from chiasm.client.media import Image, Pdf, Video, by_content
from chiasm.v1 import inference_pb2 as pb
from chiasm_engine.errors import InvalidRequestError

# A bare string is always text. Paths, bytes and PIL images are media, of the kind that they hold.
Content = str | Image | Video | Pdf | os.PathLike[str] | bytes | PIL.Image.Image
# One user turn, or messages such as {"role": "user", "content": [Image("a.jpg"), "What is it?"]}.
# The list is untyped because type checkers take [Image(...), "text"] for a list of objects.
Prompt = Content | Sequence[Any]


_MEDIA: dict[str, type[Image | Video | Pdf]] = {
    "image_url": Image,
    "video_url": Video,
    "video": Video,
    "file": Pdf,
}


class Options(TypedDict, total=False):
    """proto/chiasm/v1/inference.proto describes each of these."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    top_logprobs: int | None
    mm_processor_kwargs: Mapping[str, Any]
    return_token_ids: bool
    cache_salt: str
    logit_bias: Mapping[int, float]
    n: int
    json_schema: Mapping[str, Any] | str
    json_object: bool
    regex: str
    choices: Sequence[str]
    tools: Sequence[Mapping[str, Any]]  # in OpenAI's form, or just the function
    tool_choice: str
    tool_name: str
    parallel_tool_calls: bool
    keep_last_images: int | None
    stop_on_repetition: bool


def _from_openai(part: Mapping[str, Any]) -> Content:
    kind = str(part.get("type"))
    if kind == "text":
        return str(part["text"])
    if kind not in _MEDIA:
        raise InvalidRequestError(f"a part of type {kind!r} is not supported here")
    inner = part[kind] if isinstance(part[kind], Mapping) else {"url": part[kind]}
    fields = {k: v for k, v in {**part, **inner}.items() if k not in ("type", kind, "filename")}
    if (data := fields.pop("file_data", None)) is not None:
        fields["url"] = data if ":" in data[:16] else f"data:;base64,{data}"
    return _MEDIA[kind](fields.pop("url"), **fields)


def _part(content: Content | Mapping[str, Any]) -> pb.Part:
    if isinstance(content, Mapping):
        content = _from_openai(content)
    if isinstance(content, str):
        return pb.Part(text=content)
    return (content if isinstance(content, Image | Video | Pdf) else by_content(content)).part()


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _json_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, Mapping) else value


def _tool(tool: Mapping[str, Any]) -> pb.Tool:
    function = {k: v for k, v in tool.get("function", tool).items() if k != "strict"}
    return pb.Tool(**{key: _json_text(value) for key, value in function.items()})


def _tool_call(call: pb.ToolCall | Mapping[str, Any]) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    function = call.get("function", call)
    return pb.ToolCall(name=function["name"], arguments=_json_text(function["arguments"]))


def _message(message: Mapping[str, Any]) -> pb.Message:
    # The `openai` package's messages hold empty fields for features that the proto lacks.
    given = ((key, value) for key, value in message.items() if value not in (None, []))
    fields = {key: value for key, value in given if key not in ("name", "tool_call_id")}
    parts, calls = _as_list(fields.pop("content", None)), _as_list(fields.pop("tool_calls", None))
    return pb.Message(parts=map(_part, parts), tool_calls=map(_tool_call, calls), **fields)


def _in_call_order(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The server matches results to calls by their order alone."""
    ids: list[object] = []

    def place(result: Mapping[str, Any]) -> int:
        wanted = result.get("tool_call_id")
        return ids.index(wanted) if wanted in ids else len(ids)

    for are_results, run in itertools.groupby(messages, lambda m: m.get("role") == "tool"):
        turns = list(run)
        if are_results:
            turns.sort(key=place)
        calls = _as_list(turns[-1].get("tool_calls"))
        ids = [call.id if isinstance(call, pb.ToolCall) else call.get("id") for call in calls]
        yield from turns


def _take(fields: dict[str, Any], message: Any) -> dict[str, Any]:
    return {name: fields.pop(name) for name in message.DESCRIPTOR.fields_by_name if name in fields}


def build_request(prompt: Prompt, options: Options) -> pb.ChatRequest:
    if unknown := options.keys() - Options.__optional_keys__:
        raise InvalidRequestError(f"there is no option {min(unknown)!r}")
    entries = _as_list(prompt)
    messages = entries if any(map(is_message, entries)) else [{"role": "user", "content": entries}]
    fields: dict[str, Any] = {**options, "stop": _as_list(options.get("stop"))}
    sampling, wanted = _take(fields, pb.Sampling), _take(fields, pb.StructuredOutput)
    if len(wanted) > 1 or not wanted.get("choices", True):
        raise InvalidRequestError("give one json_schema, json_object, regex or list of choices")
    try:
        return pb.ChatRequest(
            messages=list(map(_message, _in_call_order(messages))),
            sampling=pb.Sampling(**sampling),
            structured_output=pb.StructuredOutput(**{k: _json_text(v) for k, v in wanted.items()}),
            tools=list(map(_tool, fields.pop("tools", None) or ())),
            **fields,
        )
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InvalidRequestError(f"the prompt or an option is malformed: {error}") from error
