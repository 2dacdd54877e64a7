import os
import shutil
from pathlib import Path

import pytest

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def missing(what):
    """Skips on a user's machine. CI installs everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def tool(name):
    return shutil.which(name) or missing(f"`{name}` on the PATH")


def shared(path):
    """Third parties' reference data, which lies beside the checkout and not in it."""
    found = Path(__file__).parents[3] / "shared" / path
    return found if found.exists() else missing(f"../shared/{path}")
