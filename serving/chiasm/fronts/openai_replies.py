"""OpenAI's reply bodies, with the extras that vLLM's users expect."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from chiasm.fronts.openai_requests import ChatBody
from chiasm.router.replies import Logprob, Piece, Summary
from chiasm.router.service import UnknownModelError, for_caller
from chiasm_engine.errors import InvalidRequestError, UnavailableError

Json = dict[str, Any]


class BodyTooLargeError(InvalidRequestError):
    """The request's body is over the limit."""


_STATUSES = (
    (UnknownModelError, 404, "model_not_found"),
    (BodyTooLargeError, 413, "request_too_large"),
    (InvalidRequestError, 400, None),
    (UnavailableError, 503, None),
    (Exception, 500, None),
)


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_reply(error: Exception) -> tuple[int, Json]:
    status, code = next((s, code) for kind, s, code in _STATUSES if isinstance(error, kind))
    return status, error_body(status, str(for_caller(error)), code)


def _logprob(entry: Logprob) -> Json:
    text = entry.token.decode(errors="replace")
    # JSON has no infinity, and OpenAI uses this value for it.
    return {"token": text, "logprob": max(entry.logprob, -9999.0), "bytes": list(entry.token)}


def _usage(summary: Summary) -> Json:
    prompt_tokens = len(summary.prompt_token_ids)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": prompt_tokens + summary.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
    }


class ChatReplies:
    def __init__(self, body: ChatBody, model: str) -> None:
        self._body = body
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
        self._head["model"] = model
        self._role_sent = False

    def whole(self, piece: Piece) -> Json:
        assert piece.summary
        message = {"role": "assistant", "content": piece.text}
        reply = self._reply("chat.completion", piece, {"message": message})
        return {**reply, "usage": _usage(piece.summary)}

    def chunks(self, piece: Piece) -> Iterator[Json]:
        delta = {"content": piece.text}
        if not self._role_sent:
            delta["role"], self._role_sent = "assistant", True
        chunk = self._reply("chat.completion.chunk", piece, {"delta": delta})
        yield chunk
        options = self._body.stream_options
        if piece.summary and options and options.include_usage:
            usage = _usage(piece.summary)
            yield {**self._head, "object": chunk["object"], "choices": [], "usage": usage}

    def _reply(self, kind: str, piece: Piece, content: Json) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
        reply = {**self._head, "object": kind, "choices": [choice]}
        if self._body.logprobs:
            entries = [
                {**_logprob(entry), "top_logprobs": [_logprob(other) for other in entry.top]}
                for entry in piece.logprobs
            ]
            choice["logprobs"] = {"content": entries}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        if summary := piece.summary:
            choice["finish_reason"] = summary.finish_reason
            reply |= {"timings": summary.timings, "media": [m.as_json() for m in summary.media]}
            if self._body.return_token_ids:
                reply["prompt_token_ids"] = summary.prompt_token_ids
        return reply
