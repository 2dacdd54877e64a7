"""Translates between the proto's messages and the router's."""

from typing import Any

import msgspec
from google.protobuf import json_format, struct_pb2
from google.protobuf.message import Message as ProtoMessage

from chiasm.router.replies import FleetStatus, Logprob, Piece
from chiasm.router.service import ChatService
from chiasm.v1 import inference_pb2 as pb
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs.conversation import (
    ChatRequest,
    Clip,
    Document,
    Message,
    Part,
    Picture,
    check_part_count,
)

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def _with_integers(value: Any) -> Any:
    """A protobuf Struct holds every number as a double."""
    if isinstance(value, dict):
        return {key: _with_integers(entry) for key, entry in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _options(options: struct_pb2.Struct, label: str) -> dict[str, Any]:
    try:
        return dict(_with_integers(json_format.MessageToDict(options)))
    except ValueError as error:
        raise InvalidRequestError(f"{label}: numbers must be finite") from error


def _set_fields(message: ProtoMessage) -> dict[str, Any]:
    return {f.name: list(value) if f.is_repeated else value for f, value in message.ListFields()}


def _media_fields(media: pb.Image | pb.Video | pb.Pdf, label: str) -> dict[str, Any]:
    fields = _set_fields(media) | _set_fields(media.resolution)
    fields.pop("resolution", None)
    sources = [fields.pop(name) for name in ("data", "url", "frames") if name in fields]
    if len(sources) > 1:
        raise InvalidRequestError(f"{label}: a clip is a file or a list of frames, not both")
    source = sources[0] if sources else b""
    if isinstance(source, list):
        if any(frame.HasField("resolution") for frame in source):
            raise InvalidRequestError(f"{label}: set the resolution on the clip, not on its frames")
        source = [frame.url or frame.data for frame in source]
    return {"source": source, "label": label, **fields}


def _part(part: pb.Part, label: str) -> Part:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "image":
            return Picture(**_media_fields(part.image, label))
        case "video":
            return Clip(**_media_fields(part.video, label))
        case "pdf":
            return Document(**_media_fields(part.pdf, label))
    raise InvalidRequestError(f"{label}: the part is empty, or of a kind that is not supported")


def chat_request(request: pb.ChatRequest) -> ChatRequest:
    check_part_count(count := len(request.messages))
    check_part_count(count := count + sum(len(message.parts) for message in request.messages))
    check_part_count(count + sum(len(p.video.frames) for m in request.messages for p in m.parts))
    messages = [
        Message(m.role, [_part(p, f"messages[{i}].parts[{j}]") for j, p in enumerate(m.parts)])
        for i, m in enumerate(request.messages)
    ]
    sampling = _set_fields(request.sampling)
    options = _options(request.mm_processor_kwargs, "mm_processor_kwargs")
    return ChatRequest(messages, sampling, options, request.cache_salt)


def _logprob(entry: Logprob) -> pb.TokenLogprob:
    return pb.TokenLogprob(
        token_id=entry.token_id,
        token=entry.token,
        logprob=entry.logprob,
        top=map(_logprob, entry.top),
    )


def chat_reply(piece: Piece, *, token_ids: bool) -> pb.ChatReply:
    reply = pb.ChatReply(
        text=piece.text,
        token_ids=piece.token_ids if token_ids else (),
        logprobs=map(_logprob, piece.logprobs),
    )
    if summary := piece.summary:
        reply.finish_reason = _FINISH_REASONS[summary.finish_reason]
        reply.usage.prompt_tokens = len(summary.prompt_token_ids)
        reply.usage.completion_tokens = summary.completion_tokens
        reply.usage.cached_tokens = summary.cached_tokens
        reply.timings.CopyFrom(pb.Timings(**msgspec.structs.asdict(summary.timings)))
        reply.media.extend(pb.MediaReport(**item.as_json()) for item in summary.media)
        if token_ids:
            reply.prompt_token_ids.extend(summary.prompt_token_ids)
    return reply


def status_reply(model: str, status: FleetStatus) -> pb.Status:
    replicas = (pb.Replica(**msgspec.structs.asdict(replica)) for replica in status.replicas)
    return pb.Status(model=model, healthy=status.healthy, replicas=replicas)


async def answer(service: ChatService, request: pb.ChatRequest) -> pb.ChatReply:
    service.check_model(request.model)
    whole = await service.complete(chat_request(request))
    return chat_reply(whole, token_ids=request.return_token_ids)
