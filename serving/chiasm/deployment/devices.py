"""The devices that each role reserves through Ray, and how a replica takes them up."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from chiasm.settings import Role, Settings
from chiasm_engine.model import Model

if TYPE_CHECKING:
    from chiasm_engine.startup import Starter


def actor_options(role: Role, settings: Settings) -> dict[str, Any]:
    """Called with Ray running. Replicas reserve no cores, since they lend them to each other."""
    return {"num_cpus": 0}


def replica_starter(model: Model, settings: Settings) -> "Starter":
    from chiasm_engine.startup import Starter  # loads torch, which the router does without

    core_board = Path(ray.get_runtime_context().get_temp_dir()) / "chiasm-cores"
    return Starter(model, settings.hardware, core_board)
