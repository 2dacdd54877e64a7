"""Reads a checkpoint's tensors by name, and accounts for every one of them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chiasm_engine.errors import StartupError
from chiasm_engine.sharding import Cut

_MOST_MAPPED_BYTES = 32 << 20
_STORED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROUNDED_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class _Files:
    """Tensors map their file. Opening it anew now and then lets the pages read so far go."""

    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str]) -> None:
        self.places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self.places |= {rename(name): (path, name) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise StartupError(f"cannot read {path}: {error}") from error
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def read(self, name: str) -> Tensor:
        path, stored_name = self.places[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor: Tensor = self._open[path].get_tensor(stored_name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open, self._mapped_bytes = {}, 0
        return tensor


class Weights:
    def __init__(self, names: Iterable[str], read: Callable[[str], Tensor], dtype: str) -> None:
        self._names = frozenset(names)
        self._unused = set(self._names)
        self._read = read
        self._rounded_type = _ROUNDED_TYPES.get(dtype)

    @classmethod
    def from_files(
        cls, paths: Sequence[Path], rename: Callable[[str], str], dtype: str
    ) -> "Weights":
        files = _Files(paths, rename)
        return cls(files.places, files.read, dtype)

    def matrix(self, name: str, *shape: int | Cut) -> Tensor:
        """In the type to keep it in. It may map the file, so callers keep only copies."""
        tensor = self._take(name, shape)
        return tensor.to(self._rounded_type or tensor.dtype)

    def floats(self, name: str, *shape: int | Cut) -> Tensor:
        return self._take(name, shape).to(torch.float32, copy=True)

    def _take(self, name: str, shape: tuple[int | Cut, ...]) -> Tensor:
        """A view of the mapped file, so that what lies outside the cuts is never read."""
        if name not in self._names:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self._unused.discard(name)
        tensor, cuts = self._read(name), [Cut.of(dimension) for dimension in shape]
        if list(tensor.shape) != (whole := [cut.whole for cut in cuts]):
            raise StartupError(
                f"the tensor {name} has shape {list(tensor.shape)}, but config.json implies {whole}"
            )
        if tensor.dtype not in _STORED_TYPES:
            raise StartupError(f"the tensor {name} has the unsupported type {tensor.dtype}")
        return tensor[tuple(slice(cut.start, cut.stop) for cut in cuts)]

    def skip(self, prefix: str) -> None:
        """Declares tensors that checkpoints store but the model does not use."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def expect_used(self, belongs: Callable[[str], bool]) -> None:
        if unexpected := sorted(filter(belongs, self._unused)):
            more = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
            raise StartupError(f"the checkpoint has an unexpected tensor {unexpected[0]}{more}")
