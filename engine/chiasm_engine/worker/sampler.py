"""Chooses the next tokens.

The order is: penalties, bias, the grammar, temperature, top-k, top-p, min-p, and then Gumbel-max.
The noise depends on the seed, the position and the token id alone, so batching, preemption and a
move to another replica all choose the same tokens. Logprobs are the model's own, from before these.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm_engine.kernels.interface import Kernels
from chiasm_engine.protocol import Token
from chiasm_engine.sampling import Sampling
from chiasm_engine.worker.sequence import SequenceState

# Dividing by less would overflow, and changes nothing that is not a tie.
_COLDEST_TEMPERATURE = 1e-5
_FIRST_NUCLEUS_GUESS = 128


def noise_key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def penalise(logits: Tensor, state: SequenceState) -> None:
    """Repetition counts the prompt too, as in transformers; OpenAI's two count only the answer."""
    sampling = state.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.from_numpy(state.token_ids[: state.length])
        scores = logits[seen]
        logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        answer = torch.from_numpy(state.token_ids[state.prompt_tokens : state.length])
        seen, counts = answer.unique(return_counts=True)  # type: ignore[no-untyped-call]
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def steer(logits: Tensor, state: SequenceState) -> None:
    if bias := state.sampling.logit_bias:
        logits[list(bias)] += torch.tensor(list(bias.values()))
    if state.allowed:
        bits = np.unpackbits(np.frombuffer(state.allowed, np.uint8), bitorder="little")
        logits.masked_fill_(torch.from_numpy(bits[: len(logits)] == 0), -math.inf)


def lowest_kept_logit(logits: Tensor, sampling: Sampling) -> float:
    """Each filter keeps the tokens above some logit, so together they are one threshold."""
    floor, temperature = -math.inf, sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits = logits.topk(sampling.top_k).values
        floor = float(logits[-1])
    if sampling.top_p < 1:
        log_total = (logits / temperature).logsumexp(0)
        count = _FIRST_NUCLEUS_GUESS  # sorting the whole vocabulary is rarely needed
        while True:
            best = logits.topk(min(count, len(logits))).values
            mass = (best / temperature - log_total).exp().cumsum(0)
            if (kept := int((mass < sampling.top_p).sum())) < len(best):
                floor = float(best[kept])
                break
            if len(best) == len(logits):
                break
            count *= 16
    if sampling.min_p > 0:
        floor = max(floor, float(logits.max()) + temperature * math.log(sampling.min_p))
    return floor


def sample(kernels: Kernels, logits: Tensor, states: Sequence[SequenceState]) -> list[Token | None]:
    """None for a row whose logits are not finite. Overwrites `logits`."""
    logprobs, temperatures, keys = {}, [], []
    for index, state in enumerate(states):
        sampling, row = state.sampling, logits[index]
        if sampling.top_logprobs is not None:
            logprobs[index] = row.log_softmax(0)
        penalise(row, state)
        steer(row, state)
        greedy = sampling.temperature < _COLDEST_TEMPERATURE
        if not greedy and (floor := lowest_kept_logit(row, sampling)) > -math.inf:
            row.masked_fill_(row < floor, -math.inf)
        temperatures.append(0.0 if greedy else sampling.temperature)
        keys.append(0 if greedy else noise_key(sampling.seed, state.length))

    chosen = kernels.sample(logits, torch.tensor(temperatures), torch.tensor(keys)).tolist()
    return [
        None if token < 0 else _describe(token, logprobs.get(index), state.sampling.top_logprobs)
        for index, (token, state) in enumerate(zip(chosen, states, strict=True))
    ]


def _describe(token: int, logprobs: Tensor | None, top: int | None) -> Token:
    if logprobs is None:
        return Token(token)
    values, ids = logprobs.topk(min(top or 0, len(logprobs)))
    return Token(
        token, float(logprobs[token]), tuple(zip(ids.tolist(), values.tolist(), strict=True))
    )
