"""Stands in for a worker's `ray start`, which joins no cluster that is confined to loopback.

It reads the flags with that command's own parser, and adds a node as `ray.cluster_utils` does.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.scripts.scripts import start

if __name__ == "__main__":
    flags = start.make_context("ray start", sys.argv[1:]).params
    same = ["num_cpus", "num_gpus", "object_store_memory", "dashboard_agent_listen_port"]
    same += ["min_worker_port", "max_worker_port"]
    parameters = RayParams(
        gcs_address=flags["address"],
        node_ip_address="127.0.0.1",
        resources=json.loads(flags["resources"]),
        include_log_monitor=False,
        **{name: flags[name] for name in same},
    )
    node = Node(parameters, head=False)  # on SIGTERM it drains, and then exits
    signal.pause()
