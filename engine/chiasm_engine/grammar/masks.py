"""A mask has a bit for each token, lowest bit first. An empty one allows every token."""

from collections.abc import Collection

import numpy as np

from chiasm_engine.config.shapes import ceil_div


def mask_bytes(vocabulary: int) -> int:
    return ceil_div(vocabulary, 32) * 4  # llguidance writes whole words


def everything(vocabulary: int) -> bytes:
    return ((1 << vocabulary) - 1).to_bytes(mask_bytes(vocabulary), "little")


def only(token_ids: Collection[int], vocabulary: int) -> bytes:
    return with_tokens(bytes(mask_bytes(vocabulary)), token_ids)


def _bits(mask: bytes, token_ids: Collection[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A copy of the mask, and the byte and the bit of each token that is in it."""
    ids = np.fromiter(token_ids, np.int64, len(token_ids))
    ids = ids[ids < 8 * len(mask)]
    return np.frombuffer(mask, np.uint8).copy(), ids // 8, (1 << ids % 8).astype(np.uint8)


def with_tokens(mask: bytes, token_ids: Collection[int]) -> bytes:
    copy, places, bits = _bits(mask, token_ids)
    np.bitwise_or.at(copy, places, bits)
    return copy.tobytes()


def without_tokens(mask: bytes, token_ids: Collection[int]) -> bytes:
    """Of a mask that is written out, as are the two below."""
    copy, places, bits = _bits(mask, token_ids)
    np.bitwise_and.at(copy, places, ~bits)
    return copy.tobytes()


def intersection(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.uint8) & np.frombuffer(second, np.uint8)).tobytes()


def allows(mask: bytes, token_id: int) -> bool:
    byte, bit = divmod(token_id, 8)
    return byte < len(mask) and bool(mask[byte] >> bit & 1)


def allows_any(mask: bytes) -> bool:
    return mask != bytes(len(mask))
