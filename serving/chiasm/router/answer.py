"""One answer in the making: turns the engine's tokens into text, and keeps enough to resume."""

import time

import msgspec

from chiasm.router.replies import Logprob, MediaReport, Piece, Summary, Timings
from chiasm_engine.inputs.detokenizer import Detokenizer
from chiasm_engine.inputs.intake import Prepared
from chiasm_engine.inputs.tokenizer import Tokenizer
from chiasm_engine.protocol import FinishReason, GenerationRequest, Output, PrefillReport, Token


class Answer:
    def __init__(self, prepared: Prepared, tokenizer: Tokenizer, fetch_seconds: float) -> None:
        self._prepared = prepared
        self._tokenizer = tokenizer
        self._fetch_seconds = fetch_seconds
        self._detokenizer = Detokenizer(prepared.request.sampling.stop)
        self._token_ids: list[int] = []
        self._report = PrefillReport()
        self._first_token_time = 0.0

    @property
    def remaining_request(self) -> GenerationRequest:
        """Any replica continues from this as if nothing had happened."""
        return msgspec.structs.replace(self._prepared.request, generated_ids=tuple(self._token_ids))

    def extend(self, output: Output) -> Piece:
        if output.report and not self._token_ids:
            self._report, self._first_token_time = output.report, time.monotonic()
        piece = Piece()
        for index, token in enumerate(output.tokens, start=1):
            reason = output.finish_reason if index == len(output.tokens) else None
            text = b"" if reason == "stop" else self._tokenizer.answer_bytes(token.id)
            piece.text += self._detokenizer.push(text, last=reason is not None)
            piece.token_ids.append(token.id)
            self._token_ids.append(token.id)
            if token.logprob is not None:
                piece.logprobs.append(self._logprob(token, token.logprob))
            if reason := "stop" if self._detokenizer.stopped else reason:
                piece.summary = self._summary(reason)
                break
        return piece

    def _logprob(self, token: Token, logprob: float) -> Logprob:
        spell = self._tokenizer.token_bytes
        top = [Logprob(other, spell(other), value) for other, value in token.top]
        return Logprob(token.id, spell(token.id), logprob, top)

    def _summary(self, reason: FinishReason) -> Summary:
        report = self._report
        seconds = (
            *(self._fetch_seconds, report.decode_seconds, report.encode_seconds),
            *(report.queue_seconds, report.prefill_seconds),
            time.monotonic() - self._first_token_time,
        )
        return Summary(
            finish_reason=reason,
            prompt_token_ids=self._prepared.request.prompt_ids,
            completion_tokens=len(self._token_ids),
            cached_tokens=report.cached_tokens,
            timings=Timings(*(round(1000 * stage, 1) for stage in seconds)),
            media=[MediaReport.of(item) for item in self._prepared.media],
        )
