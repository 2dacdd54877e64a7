"""Translates between the proto's messages and the router's."""

from typing import Any

import msgspec
from google.protobuf import json_format, struct_pb2

from chiasm.router.replies import FleetStatus, Logprob, Piece
from chiasm.v1 import inference_pb2 as pb
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.inputs.conversation import ChatRequest, Message, Part, Picture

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


def _part(part: pb.Part, label: str) -> Part:
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "image":
            return Picture(part.image.url or part.image.data, label)
    raise InvalidRequestError(f"{label}: the part is empty, or of a kind that is not supported")


def chat_request(request: pb.ChatRequest) -> ChatRequest:
    messages = [
        Message(m.role, [_part(p, f"messages[{i}].parts[{j}]") for j, p in enumerate(m.parts)])
        for i, m in enumerate(request.messages)
    ]
    sampling = {
        field.name: list(value) if field.is_repeated else value
        for field, value in request.sampling.ListFields()
    }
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
