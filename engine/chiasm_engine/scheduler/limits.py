"""The scheduler's limits, worked out by arithmetic on the settings and the model's shape."""

from dataclasses import dataclass

from chiasm_engine.errors import StartupError
from chiasm_engine.settings import LanguageSettings
from chiasm_engine.shapes import BLOCK_TOKENS, FLOAT_BYTES, DecoderShape, blocks_for

DEFAULT_KV_BYTES = 1 << 30


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    sequences: int  # at most `step_tokens`, so that every running request can advance
    max_len: int  # fits in `blocks`, so that a request alone can always finish
    blocks: int
    window_tokens: int
    prefix_caching: bool = True
    block_tokens: int = BLOCK_TOKENS


def limits_for(settings: LanguageSettings, shape: DecoderShape, max_len: int) -> Limits:
    block_bytes = shape.kv_bytes_per_token * BLOCK_TOKENS
    one_sequence = blocks_for(max_len) * block_bytes
    kv_bytes = settings.kv_cache_memory_bytes or max(DEFAULT_KV_BYTES, one_sequence)
    if kv_bytes < one_sequence:
        raise StartupError(
            f"one sequence of {max_len} tokens needs {one_sequence} bytes of KV cache, but "
            f"--kv-cache-memory-bytes is {kv_bytes}: raise it, or lower --max-model-len"
        )
    return Limits(
        step_tokens=settings.max_num_batched_tokens,
        sequences=min(settings.max_num_seqs, settings.max_num_batched_tokens),
        max_len=max_len,
        blocks=kv_bytes // block_bytes,
        window_tokens=settings.embedding_window_bytes // (shape.width * FLOAT_BYTES),
        prefix_caching=settings.enable_prefix_caching,
    )
