"""Takes tool calls out of an answer's text as it streams. What is no valid call stays text."""

import re
import secrets

import msgspec

from chiasm_engine.inputs.conversation import ToolCall
from chiasm_engine.inputs.tool_prompts import CALL_END, CALL_START

_PREFIXES = "|".join(re.escape(CALL_START[:length]) for length in range(len(CALL_START)))
_MAY_PRECEDE_A_CALL = re.compile(rf"\s*(?:{_PREFIXES})\Z")


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def _parse(text: str) -> ToolCall | None:
    try:
        written = msgspec.json.decode(text, type=_Written)
        arguments = bytes(written.arguments).decode()
        if arguments.startswith('"'):  # JSON inside a string, as some fine-tunes write it
            arguments = msgspec.json.decode(arguments, type=str)
    except (msgspec.MsgspecError, RecursionError):
        return None
    return ToolCall(written.name, arguments, f"call_{secrets.token_hex(12)}")


class ToolCallReader:
    """A call is given out whole, once it is closed. The whitespace around it is dropped."""

    def __init__(self) -> None:
        self.count = 0
        self._held = ""

    def push(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        shown, calls = "", []
        while (start := self._held.find(CALL_START)) >= 0:
            before = self._held[:start].rstrip()
            shown, self._held = shown + before, self._held[len(before) :]
            if not (call := self._take_call(last=last)):
                break
            calls.append(call)
            self.count += 1
        else:
            undecided = _MAY_PRECEDE_A_CALL.search(self._held)
            safe = undecided.start() if undecided else len(self._held)
            shown, self._held = shown + self._held[:safe], self._held[safe:]
        if last and (self._held.strip() or not self.count):
            shown += self._held
        return shown, calls

    def _take_call(self, *, last: bool) -> ToolCall | None:
        body = self._held.partition(CALL_START)[2]
        # The closing tag may also stand inside a string, or be missing at the very end.
        ends = [match.start() for match in re.finditer(CALL_END, body)] + [len(body)] * last
        for end in ends:
            if call := _parse(body[:end]):
                self._held = body[end + len(CALL_END) :]
                return call
        return None
