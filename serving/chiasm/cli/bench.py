"""`chiasm bench`: the same workloads against each server in turn, printed side by side."""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence

from chiasm.bench.report import Figures, table
from chiasm.bench.targets import GrpcTarget, OpenAITarget, Target
from chiasm.bench.workloads import WORKLOADS, Inputs, warm_up
from chiasm.cli.client_flags import access
from chiasm.defaults import DEFAULT_ADDRESS
from chiasm_engine.errors import ChiasmError


async def _measure(options: argparse.Namespace, workloads: Sequence[str]) -> dict[str, Figures]:
    targets: list[Target] = [
        *(GrpcTarget(address, access(options)) for address in options.address),
        *(OpenAITarget(url, options.model, api_key=options.api_key) for url in options.url),
        *(OpenAITarget(url, options.model, transformers=True) for url in options.transformers_url),
    ] or [GrpcTarget(DEFAULT_ADDRESS, access(options))]
    results: dict[str, Figures] = {target.name: {} for target in targets}
    async with contextlib.AsyncExitStack() as stack:
        for target in targets:
            stack.push_async_callback(target.close)
        for target in targets:
            results[target.name] |= await warm_up(target, Inputs())
        # Workload by workload, so that a drift in the machine's speed falls on all alike.
        for workload in workloads:
            for target in targets:
                print(f"{workload}: {target.name}", file=sys.stderr)
                results[target.name] |= await WORKLOADS[workload](target, Inputs())
    return results


def run(options: argparse.Namespace) -> None:
    workloads = options.workloads.split(",")
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise ChiasmError(f"no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    results = asyncio.run(_measure(options, workloads))
    print(json.dumps(results) if options.json else table(results))
