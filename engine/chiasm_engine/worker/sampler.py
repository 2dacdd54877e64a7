"""Chooses the next tokens, on the device of the logits, and never waits for it.

The order is: penalties, bias, the mask, temperature, top-k, top-p, min-p, and then Gumbel-max.
The noise depends on the seed, the position and the token id alone, so batching, preemption and a
move to another replica all choose the same tokens. Logprobs are the model's own, from before these.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiasm_engine.config.shapes import ceil_div
from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.kernels.transfers import staging, upload
from chiasm_engine.protocol.generation import Token
from chiasm_engine.protocol.sampling import has_filters
from chiasm_engine.worker.filters import (
    lowest_kept_logit,
    lowest_kept_logits,
    weighs_whole_vocabulary,
)
from chiasm_engine.worker.penalties import Penalties
from chiasm_engine.worker.rows import EMPTY_ROW, SequenceState

# Dividing by less would overflow, and changes nothing that is not a tie.
_COLDEST_TEMPERATURE = 1e-5


class Choice(NamedTuple):
    """What a row of logits is for."""

    state: SequenceState
    position: int
    allowed: bytes = b""  # if any: a bit for each token that may be sampled, lowest bit first
    # Set for each row of a request that has drafts: those before the row. The host then decides
    # which of its tokens count.
    drafts: Sequence[int] | None = None


class Draw(NamedTuple):
    token_ids: Tensor  # for the next step: always valid ids, even where sampling failed
    # For the host, in one tensor for one copy. A row is the token or -1, and if any row wants
    # them: its logprob, the best ids, and their logprobs. fp32 holds every id exactly.
    report: Tensor


def noise_key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def add_biases(logits: Tensor, choices: Sequence[Choice]) -> None:
    vocabulary = logits.shape[1]
    biases = {
        row * vocabulary + token: bias
        for row, choice in enumerate(choices)
        for token, bias in choice.state.sampling.logit_bias.items()
        if 0 <= token < vocabulary  # or it would land in another request's row
    }
    if biases:
        places = upload(list(biases), np.int64, logits.device)
        amounts = upload(list(biases.values()), np.float32, logits.device)
        logits.view(-1).index_add_(0, places, amounts)


def apply_masks(logits: Tensor, choices: Sequence[Choice]) -> None:
    vocabulary, device = logits.shape[1], logits.device
    if not (rows := [row for row, choice in enumerate(choices) if choice.allowed]):
        return
    masks = staging((len(rows), ceil_div(vocabulary, 8)), torch.uint8, device)
    for mask, row in zip(masks.numpy(), rows, strict=True):
        given = np.frombuffer(choices[row].allowed, np.uint8)[: len(mask)]
        mask[: len(given)], mask[len(given) :] = given, 0
    bits = upload(1 << np.arange(8), np.uint8, device)
    allowed = (masks.to(device, non_blocking=True)[..., None] & bits).flatten(1)[:, :vocabulary]
    places = upload(rows, np.int64, device)
    scores = logits.index_select(0, places).masked_fill_(allowed == 0, -math.inf)
    logits.index_copy_(0, places, scores)


def _filter(
    kernels: Kernels, logits: Tensor, choices: Sequence[Choice], rows: Sequence[int]
) -> None:
    if logits.is_cpu:
        for row in rows:
            floor = lowest_kept_logit(logits[row], choices[row].state.sampling)
            logits[row].masked_fill_(logits[row] < floor, -math.inf)
        return
    groups: dict[bool, list[int]] = {}
    for row in rows:
        is_whole = weighs_whole_vocabulary(choices[row].state.sampling, logits.shape[1])
        groups.setdefault(is_whole, []).append(row)
    for group in groups.values():
        places = upload(group, np.int64, logits.device)
        scores = logits.index_select(0, places)
        floors = lowest_kept_logits(kernels, scores, [choices[row].state.sampling for row in group])
        logits.index_copy_(0, places, scores.masked_fill_(scores < floors, -math.inf))


class Sampler:
    def __init__(self, kernels: Kernels, rows: int, vocabulary: int) -> None:
        self._kernels = kernels
        self.penalties = Penalties(kernels, rows, vocabulary)

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> Draw:
        """Overwrites `logits`."""
        tops = [choice.state.sampling.top_logprobs for choice in choices]
        if reporting := [row for row, top in enumerate(tops) if top is not None]:
            places = upload(reporting, np.int64, logits.device)
            logprobs = logits.index_select(0, places).log_softmax(1)

        rows = [choice.state.row for choice in choices]
        self.penalties.apply(logits, rows, [choice.drafts or () for choice in choices])
        add_biases(logits, choices)
        apply_masks(logits, choices)
        chosen = self._draw(logits, choices)
        token_ids = chosen.clamp(min=0)
        final = [choice.state.row if choice.drafts is None else EMPTY_ROW for choice in choices]
        self.penalties.count(token_ids, final)
        if not reporting:
            return Draw(token_ids, chosen[:, None])

        values, ids = logprobs.topk(min(max(top or 0 for top in tops), logits.shape[1]))
        own = logprobs.gather(1, token_ids.index_select(0, places)[:, None])
        details = torch.cat([own, ids.float(), values], dim=1)
        details = details.new_zeros(len(choices), details.shape[1]).index_copy_(0, places, details)
        return Draw(token_ids, torch.cat([chosen[:, None].float(), details], dim=1))

    def _draw(self, logits: Tensor, choices: Sequence[Choice]) -> Tensor:
        temperatures, keys, filtered = [0.0] * len(choices), [0] * len(choices), []
        for row, (state, position, _, _) in enumerate(choices):
            if (sampling := state.sampling).temperature >= _COLDEST_TEMPERATURE:
                temperatures[row] = sampling.temperature
                keys[row] = noise_key(sampling.seed, position)
                if has_filters(sampling):
                    filtered.append(row)
        _filter(self._kernels, logits, choices, filtered)
        device = logits.device
        return self._kernels.sample(
            logits, upload(temperatures, np.float32, device), upload(keys, np.int64, device)
        )


def read_report(report: Tensor, choices: Sequence[Choice]) -> list[list[Token]]:
    """Each choice's token, or none if its logits were not finite. `report` is on the host."""
    results: list[list[Token]] = []
    for (token, *details), choice in zip(report.tolist(), choices, strict=True):
        if token < 0:
            results.append([])
        elif (top := choice.state.sampling.top_logprobs) is None:
            results.append([Token(int(token))])
        else:
            count = len(details) // 2
            best = zip(map(int, details[1 : 1 + count]), details[1 + count :], strict=True)
            results.append([Token(int(token), details[0], tuple(best)[:top])])
    return results
