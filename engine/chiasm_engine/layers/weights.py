"""Reads a checkpoint's tensors by name, and accounts for every one of them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chiasm_engine.errors import StartupError

_STORED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROUNDED_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Weights:
    def __init__(self, names: Iterable[str], read: Callable[[str], Tensor], dtype: str) -> None:
        self._names = frozenset(names)
        self._unused = set(self._names)
        self._read = read
        self._rounded_type = _ROUNDED_TYPES.get(dtype)

    @classmethod
    def from_files(cls, files: Sequence[Path], dtype: str) -> "Weights":
        file_of: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    file_of |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise StartupError(f"cannot read {path}: {error}") from error

        def read(name: str) -> Tensor:
            # A mapping of its own, so that the file's pages leave memory with the tensor.
            with safe_open(file_of[name], "pt") as file:
                tensor: Tensor = file.get_tensor(name)
                return tensor

        return cls(file_of, read, dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def matrix(self, name: str, *shape: int) -> Tensor:
        """In the type to keep it in. It may map the file, so callers keep only copies."""
        tensor = self._take(name, shape)
        return tensor.to(self._rounded_type or tensor.dtype)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._take(name, shape).to(torch.float32, copy=True)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._names:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self._unused.discard(name)
        tensor = self._read(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype not in _STORED_TYPES:
            raise StartupError(f"the tensor {name} has the unsupported type {tensor.dtype}")
        return tensor

    def skip(self, prefix: str) -> None:
        """Declares tensors that checkpoints store but the model does not use."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def expect_used(self, belongs: Callable[[str], bool]) -> None:
        if unexpected := sorted(filter(belongs, self._unused)):
            more = f" and {len(unexpected) - 1} more" if len(unexpected) > 1 else ""
            raise StartupError(f"the checkpoint has an unexpected tensor {unexpected[0]}{more}")
