from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.client.boxes import Box, find_boxes
from chiasm.v1 import inference_pb2 as pb
from chiasm_engine.errors import ChiasmError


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
    tool_calls: Sequence[pb.ToolCall] = ()
    index: int = 0  # among the `n` answers
    other_answers: Sequence["Reply"] = ()

    def boxes(self, item: int = -1) -> list[Box]:
        """A whole answer's boxes, in the pixels of the original upright `media[item]`."""
        if not self.media:
            raise ChiasmError("the reply has no media for boxes to refer to")
        return find_boxes(self.text, self.media[item])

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
            tool_calls=list(reply.tool_calls),
            index=reply.index,
            other_answers=list(map(cls.from_proto, reply.other_answers)),
        )
