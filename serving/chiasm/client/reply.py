from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Reply:
    """A whole answer, or a piece of a stream. Only the last piece has a finish reason."""

    text: str
    finish_reason: str | None
    token_ids: Sequence[int]
    logprobs: Sequence[pb.TokenLogprob]
    prompt_token_ids: Sequence[int]
    usage: pb.Usage
    timings: pb.Timings
    media: Sequence[pb.MediaReport]

    @classmethod
    def from_proto(cls, reply: pb.ChatReply) -> "Reply":
        reason = pb.FinishReason.Name(reply.finish_reason).removeprefix("FINISH_REASON_").lower()
        return cls(
            text=reply.text,
            finish_reason=reason if reply.finish_reason else None,
            token_ids=list(reply.token_ids),
            logprobs=list(reply.logprobs),
            prompt_token_ids=list(reply.prompt_token_ids),
            usage=reply.usage,
            timings=reply.timings,
            media=list(reply.media),
        )
