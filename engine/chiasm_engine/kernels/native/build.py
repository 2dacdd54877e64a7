"""Compiles the kernel library. The package's build runs this file, so it imports only stdlib."""

import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent

# Keyed by the fp32 lanes of a vector. Four lanes need nothing beyond SSE2 or NEON.
X86_FLAGS = {4: [], 8: ["-mavx2", "-mfma", "-mf16c"], 16: ["-mavx512bw", "-mfma", "-mf16c"]}
COMMON_FLAGS = [
    *("-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
    *(
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-Wall",
        "-Wextra",
        "-Wno-psabi",
    ),
]


class BuildError(Exception):
    """The compiler is missing, or it refused the source."""


def library_path(lanes: int, folder: Path = FOLDER) -> Path:
    return folder / f"libchiasm-{lanes}lanes.so"


def compile_library(output: Path, flags: Sequence[str]) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = sorted(str(path) for path in (FOLDER / "src").glob("*.c"))
    command = [*compiler, *COMMON_FLAGS, *flags, *sources, "-lm", "-o", str(output)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {compiler[0]!r}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} failed:\n{error.stderr}") from error
    return output


def build_all(folder: Path = FOLDER) -> list[Path]:
    variants = X86_FLAGS if platform.machine() == "x86_64" else {4: []}
    outputs = [library_path(lanes, folder) for lanes in variants]
    with ThreadPoolExecutor() as compilers:
        return list(compilers.map(compile_library, outputs, variants.values()))
