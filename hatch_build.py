"""The build hook that compiles the native kernels into the wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = "chiasm_engine/kernels/native"


class NativeKernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        in_tree = Path(self.root, "engine", NATIVE)
        build = runpy.run_path(str(in_tree / "build.py"))
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        try:
            libraries = build["build_all"](in_tree if editable else Path(self._scratch.name))
        except build["BuildError"] as error:
            self.app.display_warning(f"Building without native kernels: {error}")
            return
        if not editable:
            build_data["force_include"] |= {str(p): f"{NATIVE}/{p.name}" for p in libraries}
            # Loaded with ctypes, so tied to the platform but not to a Python version.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
