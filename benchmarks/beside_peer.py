"""The workloads of `chiasm bench`, on the whole platform and on a peer, in alternating rounds.

    python -m benchmarks.beside_peer llama.cpp LLAMA_SERVER -m MODEL.gguf --mmproj PROJECTOR.gguf
    python -m benchmarks.beside_peer transformers PEER_VENV/bin/transformers

Only one server is up at a time, so that neither pays for the other's idling. docs/performance.md
says how to prepare each peer.
"""

import asyncio
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.servers import MODEL, Running, chiasm, free_port, running
from chiasm.bench import workloads
from chiasm.bench.report import Figures, table
from chiasm.bench.targets import OpenAITarget, Trace
from chiasm_engine.checkpoint import locate
from chiasm_engine.host import usable_cores

PLOT = Path(__file__).parents[1] / "docs/plots/token-gaps.png"
# transformers serves one request at a time, which makes the other workloads take many minutes.
WORKLOADS = {"llama.cpp": list(workloads.WORKLOADS), "transformers": ["single", "batch"]}
ROUNDS = {"llama.cpp": 3, "transformers": 1}


def one_tile_copy(folder: Path) -> None:
    """`transformers serve` takes no processor options, so both get a checkpoint that has them."""
    for file in locate(MODEL, None, weights=True).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file.resolve())


@contextlib.contextmanager
def serving(name: str, command: Sequence[str], folder: str) -> Iterator[Running]:
    if name == "Chiasm":
        with chiasm(folder) as (server, _):
            yield server
        return
    flags: list[object] = ["serve", folder, "--dtype", "float32", "--device", "cpu"]
    if name == "llama.cpp":
        flags = ["-t", usable_cores(), "-np", 16, "-c", 16384, "--offline", "--log-disable"]
    flags += ["--host", "127.0.0.1", "--port", port := free_port()]
    with running([*command, *flags], port, HF_HUB_OFFLINE="1") as server:
        yield server


async def measure(target: OpenAITarget, names: Sequence[str]) -> tuple[Figures, list[Trace]]:
    figures, streams = await workloads.warm_up(target, inputs := workloads.Inputs()), []
    for name in names:
        if name == "mixed":
            figures |= workloads.worst_gap(streams := await workloads.mixed_streams(target, inputs))
        else:
            figures |= await workloads.WORKLOADS[name](target, inputs)
    return figures, streams


def plot_gaps(streams: Mapping[str, Sequence[Trace]]) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((8, 3.2), layout="constrained")).subplots()
    for name, (trace, *_) in streams.items():
        gaps = [1000 * (b - a) for a, b in itertools.pairwise(trace.arrivals)]
        axes.plot([at - trace.sent for at in trace.arrivals[1:]], gaps, ".-", lw=0.6, label=name)
    axes.set(yscale="log", xlabel="Seconds", ylabel="Gap before each token (ms)")
    axes.set_title("One of four text streams, while three photos arrive")
    axes.legend()
    figure.savefig(PLOT, dpi=110)


async def main(peer: str, command: Sequence[str], folder: str) -> None:
    rounds: defaultdict[str, list[Figures]] = defaultdict(list)
    streams = {}
    for name in ("Chiasm", peer) * ROUNDS[peer]:
        with serving(name, command, folder) as server:
            start = {"ready (s)": server.ready_seconds, "PSS ready (GB)": server.pss_bytes() / 1e9}
            target = OpenAITarget(server.url, folder, transformers=name == "transformers")
            figures, streams[name] = await measure(target, WORKLOADS[peer])
            await target.close()
            rounds[name].append(figures | start | {"PSS after (GB)": server.pss_bytes() / 1e9})
        print(name, rounds[name][-1], file=sys.stderr)
    medians = {
        name: {figure: statistics.median(one[figure] for one in runs) for figure in runs[0]}
        for name, runs in rounds.items()
    }
    print(table(medians))
    if streams[peer]:
        plot_gaps(streams)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        one_tile_copy(Path(temporary))
        asyncio.run(main(sys.argv[1], sys.argv[2:], temporary))
