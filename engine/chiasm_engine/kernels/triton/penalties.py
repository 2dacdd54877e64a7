# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Repetition, presence and frequency penalties, in one pass over the logits."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div
from chiasm_engine.kernels.interface import ANSWER_COUNT

_TILE = 2048
_ANSWER_COUNT = tl.constexpr(ANSWER_COUNT)


@triton.jit
def _penalise(logits, counts, rows, amounts, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = tl.load(rows + row).to(tl.int64)
    seen = tl.load(counts + source * VOCABULARY + tokens, mask=tokens < VOCABULARY, other=0)
    places = logits + row * VOCABULARY + tokens
    scores = tl.load(places, mask=seen > 0, other=0)
    repetition = tl.load(amounts + 3 * row)
    scores = tl.where(scores < 0, scores * repetition, tl.math.div_rn(scores, repetition))
    answered = (seen // _ANSWER_COUNT).to(tl.float32)
    cost = tl.load(amounts + 3 * row + 1) + answered * tl.load(amounts + 3 * row + 2)
    tl.store(places, scores - tl.where(answered > 0, cost, 0.0), mask=seen > 0)


def penalise(logits: Tensor, counts: Tensor, rows: Tensor, amounts: Tensor) -> None:
    vocabulary = logits.shape[1]
    _penalise[len(logits), ceil_div(vocabulary, _TILE)](
        logits, counts, rows, amounts, vocabulary, _TILE, num_warps=8
    )
