"""`chiasm status`: the replicas and their load."""

import argparse
import json

from chiasm.cli.client_flags import access
from chiasm.client.grpc_client import Client
from chiasm.v1 import inference_pb2 as pb

_TIMEOUT_SECONDS = 30


def _stats(replica: pb.Replica) -> dict[str, float]:
    ordered = sorted(replica.stats.items())
    return {name: int(value) if value.is_integer() else value for name, value in ordered}


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _summary(stats: dict[str, float]) -> list[str]:
    facts = []
    if "requests_active" in stats:
        facts.append(f"{stats['requests_active']} open, {stats['calls_ok']} answered")
        facts.append(f"{stats['calls_rejected']} turned away, {stats['streams_resumed']} resumed")
    if "kv_use" in stats:
        facts.append(f"{stats['requests_running']} running, {stats['requests_waiting']} waiting")
        facts.append(f"KV {stats['kv_use']:.0%}")
        facts.append(f"prefix hits {_share(stats['cached_tokens'], stats['prompt_tokens'])}")
    if "backlog_seconds" in stats:
        hits = stats["chunk_cache_hits"]
        facts.append(f"backlog {stats['backlog_seconds']:.1f} s")
        facts.append(f"chunk hits {_share(hits, hits + stats['chunks_encoded'])}")
    return facts


def run(options: argparse.Namespace) -> None:
    with Client(options.address, **access(options, _TIMEOUT_SECONDS)) as client:
        status = client.status()
    if options.json:
        replicas = [
            {"role": r.role, "pid": r.pid, "id": r.id, **_stats(r)} for r in status.replicas
        ]
        print(json.dumps({"model": status.model, "healthy": status.healthy, "replicas": replicas}))
        return
    print(f"{status.model}: {'healthy' if status.healthy else 'NOT healthy'}")
    for replica in status.replicas:
        facts = ", ".join(_summary(_stats(replica)))
        print(f"{replica.role:<8} {replica.id} (pid {replica.pid}): {facts}")
