"""Turns a step plan into the decoder's inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm_engine.kernels.interface import PagedBatch, Rotation
from chiasm_engine.layers.decoder import Decoder
from chiasm_engine.scheduler.limits import Limits
from chiasm_engine.scheduler.plan import StepPlan
from chiasm_engine.shapes import BLOCK_TOKENS, blocks_for
from chiasm_engine.worker.positions import AXES
from chiasm_engine.worker.sequence import SequenceState


class BatchBuffers:
    """The inputs of a step. They never move, so a captured graph finds each step's in place."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._decoder = decoder
        sequences = limits.sequences
        tokens = min(limits.step_tokens, sequences * limits.max_len)
        self._hidden = torch.empty(tokens, decoder.shape.width)
        self._rotation = torch.empty(2, tokens, decoder.rotary.pairs)
        self._token_ids = np.zeros(tokens, np.int64)
        self._indices = np.zeros(tokens, np.int64)  # of each token in its sequence
        self._positions = np.zeros((tokens, AXES), np.int64)
        self._slots = np.zeros(tokens, np.int32)
        self._query_starts = np.zeros(sequences + 1, np.int32)
        self._context_lengths = np.zeros(sequences, np.int32)
        self._block_tables = np.zeros((sequences, blocks_for(limits.max_len)), np.int32)

    def fill(self, plan: StepPlan, states: Sequence[SequenceState]) -> None:
        row = 0
        for index, (span, state) in enumerate(zip(plan.spans, states, strict=True)):
            rows = slice(row, row := row + span.end - span.start)
            self._token_ids[rows] = state.token_ids[span.start : span.end]
            self._indices[rows] = range(span.start, span.end)
            self._positions[rows] = state.positions.between(span.start, span.end)
            self._query_starts[index + 1] = row
            self._context_lengths[index] = span.end
            self._block_tables[index, : state.blocks] = state.block_table[: state.blocks]

        owners = np.repeat(np.arange(len(states)), np.diff(self._query_starts[: len(states) + 1]))
        blocks, offsets = np.divmod(self._indices[:row], BLOCK_TOKENS)
        self._slots[:row] = self._block_tables[owners, blocks] * BLOCK_TOKENS + offsets
        cos, sin = self._decoder.rotary(torch.from_numpy(self._positions[:row]))
        self._rotation[0, :row], self._rotation[1, :row] = cos, sin

        self._hidden[:row] = self._decoder.vocabulary.embed(torch.from_numpy(self._token_ids[:row]))
        # By position and never by token id, so a placeholder that the model emits is harmless.
        for overlay in plan.overlays:
            rows = slice(overlay.row, overlay.row + len(overlay.embeddings))
            self._hidden.numpy()[rows] = overlay.embeddings

    def views(self, tokens: int, sequences: int) -> tuple[Tensor, Rotation, PagedBatch]:
        batch = PagedBatch(
            torch.from_numpy(self._slots[:tokens]),
            torch.from_numpy(self._query_starts[: sequences + 1]),
            torch.from_numpy(self._context_lengths[:sequences]),
            torch.from_numpy(self._block_tables[:sequences]),
        )
        return self._hidden[:tokens], Rotation(*self._rotation[:, :tokens]), batch
