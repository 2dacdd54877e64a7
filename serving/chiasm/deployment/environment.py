"""The environment of an embedded Ray. Ray reads it when imported, so this module imports none."""

import os
import secrets
import site
from pathlib import Path

from chiasm.serve_config import SERVE_ENVIRONMENT
from chiasm_engine.host import usable_cores


def embedded_environment(folder: Path) -> dict[str, str]:
    """Keeps Ray on loopback and its files in `folder`, and stops it from calling anyone."""
    # Even with usage stats off, Ray asks the cloud metadata address who it is unless its home
    # folder has this file. So it gets a home of its own, and what lives in the user's is named.
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        **SERVE_ENVIRONMENT,
        "HOME": str(home),
        "HF_HOME": str(Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",  # request lines differ only in their numbers
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Serve opens a port for each replica on every interface. The token guards those.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAYON_NUM_THREADS": str(usable_cores()),
    }
