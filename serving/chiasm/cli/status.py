"""`chiasm status`: the replicas and their load."""

import argparse
import json

from chiasm.client.grpc_client import Client
from chiasm.v1 import inference_pb2 as pb

_TIMEOUT_SECONDS = 30


def _stats(replica: pb.Replica) -> dict[str, float]:
    ordered = sorted(replica.stats.items())
    return {name: int(value) if value.is_integer() else value for name, value in ordered}


def run(options: argparse.Namespace) -> None:
    with Client(options.address, timeout=_TIMEOUT_SECONDS) as client:
        status = client.status()
    if options.json:
        replicas = [
            {"role": r.role, "pid": r.pid, "id": r.id, **_stats(r)} for r in status.replicas
        ]
        print(json.dumps({"model": status.model, "healthy": status.healthy, "replicas": replicas}))
        return
    print(f"{status.model}: {'healthy' if status.healthy else 'NOT healthy'}")
    for replica in status.replicas:
        print(f"\n{replica.role} {replica.id} (pid {replica.pid})")
        for name, value in _stats(replica).items():
            print(f"  {name.replace('_', ' '):<20}{value:>14,}")
