"""A job's output, in OpenAI's batch format. It is also the job's only record of its progress."""

import fcntl
import io
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from chiasm.batch.rows import ID_PREFIX
from chiasm_engine.errors import ChiasmError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None = None
    error: dict[str, Any] | None = None

    @property
    def succeeded(self) -> bool:
        return self.response is not None and self.response.status_code == 200


def _open_locked(path: Path) -> io.BufferedRandom:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        file.close()
        raise ChiasmError(f"another job is writing to {path}") from error
    return file


class ResultFile:
    """Opening it keeps every answer, and drops failures and a torn last line, to be run again."""

    def __init__(self, path: Path, row_ids: Mapping[str | None, str]) -> None:
        """`row_ids` has the id of the job's row for each `custom_id`."""
        if path.exists() and not path.is_file():
            raise ChiasmError(f"a rerun reads {path}, so it must be a plain file")
        self.answered: set[str] = set()
        self._path = path
        self._file = _open_locked(path)
        try:
            self._resume(row_ids)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()

    def _answers(self) -> Iterator[tuple[int, bytes, Result]]:
        self._file.seek(0)
        for number, saved in enumerate(self._file, start=1):
            if not (line := saved.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                result = msgspec.json.decode(line, type=Result)
            except (msgspec.MsgspecError, UnicodeError):
                if not saved.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    return
                result = None
            if result is None or not result.id.startswith(ID_PREFIX):
                raise ChiasmError(f"{self._path}, line {number}: this is not a batch's output")
            if result.succeeded:
                yield number, line + b"\n", result

    def _resume(self, row_ids: Mapping[str | None, str]) -> None:
        kept_bytes, ends_whole = 0, True
        for number, line, result in self._answers():
            if row_ids.get(result.custom_id, result.id) != result.id:
                raise ChiasmError(
                    f"{self._path}, line {number}: {result.custom_id!r} was answered for another "
                    "request; remove that line, or choose another --output"
                )
            self.answered.add(result.id)
            kept_bytes += len(line)
        if size := self._file.seek(0, os.SEEK_END):
            ends_whole = os.pread(self._file.fileno(), 1, size - 1) == b"\n"
        if kept_bytes != size or not ends_whole:
            self._rewrite()

    def _rewrite(self) -> None:
        """Through a second file, so that a crash now loses nothing either."""
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.new")
        file = _open_locked(draft)
        file.truncate(0)
        file.writelines(line for _, line, _ in self._answers())
        file.flush()
        os.fsync(file.fileno())
        shutil.copymode(target, draft)
        draft.replace(target)
        self._file.close()
        self._file = file
