"""The language half of a model on one device."""

import itertools
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from chiasm_engine.loading import load_decoder, open_weights
from chiasm_engine.model import Model
from chiasm_engine.platforms.cpu import CpuPlatform, Step
from chiasm_engine.protocol import Token
from chiasm_engine.scheduler.limits import limits_for
from chiasm_engine.scheduler.plan import StepPlan
from chiasm_engine.settings import LanguageSettings
from chiasm_engine.worker.batch import BatchBuffers
from chiasm_engine.worker.sampler import sample
from chiasm_engine.worker.sequence import SequenceState


class Worker:
    def __init__(self, model: Model, platform: CpuPlatform, settings: LanguageSettings) -> None:
        family, group = model.family, platform.group
        self.limits = limits_for(settings, family.decoder_shape, model.max_len)
        self._decoder = load_decoder(family, open_weights(model), platform.kernels, group)
        self._platform = platform
        self._eager = settings.enforce_eager
        self._caches = self._decoder.new_caches(self.limits.blocks)
        self._buffers = BatchBuffers(self._decoder, self.limits)
        self._states: dict[int, SequenceState] = {}
        self._graphs: dict[int, Step] = {}

    def accept(self, sampled: Mapping[int, int]) -> None:
        """Only rank 0 samples, so that the ranks cannot disagree. This tells the others."""
        if self._platform.group.rank:
            for request, token_id in sampled.items():
                self._states[request].append(token_id)

    def execute(self, plan: StepPlan) -> dict[int, Token | None]:
        """The next token of each request that caught up; None if its logits are not finite."""
        for request in plan.retired:
            del self._states[request]
        for admission in plan.admitted:
            self._states[admission.request] = SequenceState(admission)
        states = [self._states[span.request] for span in plan.spans]
        for span, state in zip(plan.spans, states, strict=True):
            state.allowed = span.allowed
            if span.new_blocks:
                state.add_blocks(span.new_blocks)
        self._buffers.fill(plan, states)

        sampling = [i for i, span in enumerate(plan.spans) if span.end == states[i].length]
        if len(sampling) == plan.tokens and not self._eager:
            logits = self._graph(plan.tokens)()
        else:
            hidden = self._forward(plan.tokens, len(states))
            if not sampling:
                return {}
            ends = list(itertools.accumulate(span.end - span.start for span in plan.spans))
            logits = self._decoder.own_logits(hidden[[ends[i] - 1 for i in sampling]])
        logits = self._decoder.vocabulary.all_logits(logits)
        if self._platform.group.rank:
            return {}

        tokens = sample(self._platform.kernels, logits, [states[i] for i in sampling])
        for index, token in zip(sampling, tokens, strict=True):
            if token is not None:
                states[index].append(token.id)
        return {plan.spans[i].request: token for i, token in zip(sampling, tokens, strict=True)}

    def _forward(self, tokens: int, sequences: int) -> Tensor:
        hidden, rotation, batch = self._buffers.views(tokens, sequences)
        return self._decoder.forward(hidden, rotation, self._caches, batch)

    def _decode(self, sequences: int) -> Tensor:
        return self._decoder.own_logits(self._forward(sequences, sequences))

    def _graph(self, sequences: int) -> Step:
        # On the CPU a capture costs a few milliseconds and padding costs arithmetic, so every
        # batch size is a bucket of its own, captured when it first occurs.
        if sequences not in self._graphs:
            self._graphs[sequences] = self._platform.capture(partial(self._decode, sequences))
        return self._graphs[sequences]
