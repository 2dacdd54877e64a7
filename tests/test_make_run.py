"""The README's first command, on real weights."""

import os
import shlex
import subprocess
from pathlib import Path

from chiasm.samples import PHOTO
from tests.support.oracle import Oracle
from tests.support.requirements import SMOLVLM, tool
from tests.support.server import PROJECT, Server, alive, check_reply, request, wait_for
from tests.support.stack import chat


def test_make_run_answers_keeps_serving_and_leaves_nothing_behind(real_weights, tmp_path):
    folder, make = real_weights(SMOLVLM), tool("make")
    options = {"do_image_splitting": False, "size": {"longest_edge": 2048}}
    expected = Oracle(folder).expect(chat(PHOTO.read_bytes(), "What is this?", options=options))
    hub = os.environ.get("HF_HUB_CACHE") or str(folder.parents[2])

    def make_run(ports):
        return [make, "--assume-old=setup", "run", f"ARGS={' '.join(ports)}"]

    environment = {"HOME": str(tmp_path), "HF_HUB_CACHE": hub, "HF_HOME": str(Path(hub).parent)}
    with Server(launch=make_run, environment=environment, cwd=PROJECT) as server:
        server.wait_for_output("What time of day is it?")
        output = server.output
        phases = ["--mm-processor-kwargs", "Fetching", "Starting Ray", "loading weights", "Ready"]
        assert [output.index(phase) for phase in phases] == sorted(map(output.index, phases))
        assert "rocket" in output.partition("Answer:")[2].splitlines()[0]

        next_question = shlex.split(output.strip().splitlines()[-1])
        assert "night" in subprocess.check_output(next_question, cwd=PROJECT, text=True).lower()
        question = request(PHOTO.read_bytes(), "What is this?", options=options, top_logprobs=20)
        check_reply(expected, server.grpc.Chat(question), tolerance=1e-3)

        processes = server.processes()
        ray_processes = [p for p in processes if Path(p.environ().get("HOME", "")) != tmp_path]
        peers = {c.raddr.ip for p in ray_processes for c in p.net_connections() if c.raddr}
        assert peers <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        raylet = next(p for p in ray_processes if p.name() == "raylet")
        ray_home = Path(raylet.environ()["HOME"])
        assert (ray_home / "ray_bootstrap_config.yaml").exists()  # or Ray asks the cloud who it is

        server.interrupt()
        server.wait_for_output("Stopped")
        wait_for(lambda: not alive(processes), 10)
        assert "Traceback" not in server.output
        assert not ray_home.parent.exists()
        assert not list(tmp_path.iterdir())
