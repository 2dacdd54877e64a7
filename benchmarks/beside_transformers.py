"""`chiasm bench` on the whole platform and on `transformers serve` in fp32, in one run.

    python -m benchmarks.beside_transformers PEER_VENV/bin/transformers

The peer's environment needs `transformers[serving]` and torchvision.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.servers import CHIASM, chiasm, free_port, running
from chiasm_engine.checkpoint import locate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def one_tile_copy(folder: Path) -> None:
    """`transformers serve` takes no processor options, so both get a checkpoint that has them."""
    for file in locate(MODEL, None, weights=True).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file.resolve())


def main(transformers: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        one_tile_copy(Path(folder))
        port = free_port()
        command = [transformers, "serve", folder, "--host", "127.0.0.1", "--port", port]
        command += ["--dtype", "float32", "--device", "cpu"]
        with chiasm(folder) as (ours, _), running(command, port, HF_HUB_OFFLINE="1") as peer:
            pss_when_ready = ours.pss_bytes()
            targets = ["--url", ours.url, "--transformers-url", peer.url, "--model", folder]
            subprocess.run([CHIASM, "bench", *targets], check=True)
            print(f"ready: {ours.ready_seconds:.1f} s (transformers: {peer.ready_seconds:.1f} s)")
            print(
                f"PSS: {pss_when_ready / 1e9:.2f} GB ready, {ours.pss_bytes() / 1e9:.2f} GB after"
            )


if __name__ == "__main__":
    main(sys.argv[1])
