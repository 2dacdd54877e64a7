"""Notices an answer that is stuck in a loop.

Only length tells a loop from a table of equal cells or rows, so what might be a table gets far
more rope than prose does.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

_LONGEST_PERIOD = 512
# The least repeats, and the least tokens that they cover.
_PROSE_LOOP = (5, 128)
_ANY_LOOP = (100, 1024)
_TABLE_MARKUP = re.compile(
    r"[|\t&{}]|</?t[dhr]|<[a-z]cel>|[,;]\S"
    r'|",\s+"'  # a JSON list of strings
    r"|[^\s.!?] {2,}\S|\d ?\S? *\n"  # columns set apart by spaces, or lines that end in a figure
)
_WORD = re.compile(r"[^\W\d_]{2,3}")  # or a stretch of one, for scripts without spaces


def _is_prose(text: str) -> bool:
    return not _TABLE_MARKUP.search(2 * text) and len(_WORD.findall(text)) >= 4


class RepetitionWatch:
    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell
        self._periods = np.arange(1, _LONGEST_PERIOD + 1)
        self._recent = np.full(_LONGEST_PERIOD, -1)  # newest first
        # For each period: how many of the latest tokens equal the one that far back.
        self._runs = np.zeros(_LONGEST_PERIOD, np.int64)

    def is_looping_after(self, token_id: int) -> bool:
        self._runs = (self._runs + 1) * (self._recent == token_id)
        self._recent = np.append(token_id, self._recent[:-1])
        if not (period := self._shortest_period(*_PROSE_LOOP)):
            return False
        unit: Sequence[int] = self._recent[:period][::-1].tolist()
        text = b"".join(map(self._spell, unit)).decode(errors="ignore")
        return _is_prose(text) or bool(self._shortest_period(*_ANY_LOOP))

    def _shortest_period(self, repeats: int, tokens: int) -> int:
        covered = self._runs + self._periods
        loops = (covered >= repeats * self._periods) & (covered >= tokens)
        return int(loops.argmax()) + 1 if loops.any() else 0
