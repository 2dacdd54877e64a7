"""Arithmetic for launches. Triton's own functions for it take over 2 µs a call on the host."""


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0
