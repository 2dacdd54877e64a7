"""Two real ranks over Gloo, run as on GPUs: with overlapped steps, and the encoder in rank 0."""

import asyncio
import contextlib
import gc
import itertools
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from chiasm_engine.errors import ChiasmError, StartupError, UnavailableError
from chiasm_engine.kernels.reference import ReferenceKernels
from chiasm_engine.models.family import ChunkInput
from chiasm_engine.platforms.collectives import ProcessGroup
from chiasm_engine.protocol.embeddings import Resident
from tests.support import counting_rank
from tests.support.drafts import assert_drafts_change_nothing
from tests.support.media import png
from tests.support.oracle import Oracle
from tests.support.ranks import ranks_of
from tests.support.reading import check_together, expected_logprobs
from tests.support.server import alive, wait_for
from tests.support.stack import Stack, chat
from tests.support.traffic import assert_same_through_random_traffic

SETTINGS = {"max_num_batched_tokens": 50, "max_model_len": 240, "kv_cache_memory_bytes": 240 * 256}


@pytest.fixture(scope="module")
def pair(run, miniature):
    stack = Stack(run, miniature, tensor_parallel_size=2, async_scheduling=True, **SETTINGS)
    yield stack
    stack.close()


def test_two_ranks_answer_as_one_through_random_traffic(pair, stack):
    assert_same_through_random_traffic(pair, stack, seed=0)


def test_two_ranks_score_prompts_as_transformers_does(pair, miniature):
    requests = [chat(png(1), "Why? " * 9, max_tokens=count, prompt_logprobs=2) for count in (0, 2)]
    oracle = Oracle(miniature)
    check_together(pair, [(request, expected_logprobs(oracle, request)) for request in requests])


def test_drafts_change_no_token_on_two_overlapped_ranks(pair):
    assert_drafts_change_nothing(pair)


def test_embeddings_stay_in_the_worker_until_nothing_refers_to_them(pair):
    photo, channel = png(77), pair.engine._executor.side_channel
    item = pair.prepare(chat(photo)).request.media[0]
    residents = pair.embeddings(item, photo)
    assert all(isinstance(resident, Resident) for resident in residents)
    handles = {resident.handle for resident in residents}
    del residents
    assert not handles & set(channel.take_released())  # the encoder's cache has them
    pair.encoder._cache._entries.clear()
    pair.encoder._batcher._thread.submit(int).result()  # its last batch's frames are gone
    pair.run(asyncio.sleep(0))  # the loop lets go of its last callbacks
    gc.collect()
    assert handles <= set(channel.take_released())


def test_garbage_collection_leaves_out_a_ranks_libraries(run, miniature, tmp_path, monkeypatch):
    monkeypatch.setattr("chiasm_engine.executor.processes.RANK_MODULE", counting_rank.__name__)
    monkeypatch.setenv("PYTHONPATH", str(Path(counting_rank.__file__).parents[2]), os.pathsep)
    monkeypatch.setenv("OBJECT_COUNT_FILE", str(count := tmp_path / "count"))
    with contextlib.closing(Stack(run, miniature, tensor_parallel_size=2)) as stack:
        stack.ask(png(1), max_tokens=2)
    assert max(map(int, count.read_text().split())) < 20_000  # torch alone has over 100,000


def test_an_encoder_fault_in_the_worker_spares_the_steps(pair):
    with pytest.raises(ChiasmError, match="the worker failed"):
        pair.engine._executor.side_channel.encode([ChunkInput(np.zeros(3, np.uint8), b"", 0)])
    assert len(pair.ask(png(78), max_tokens=3).token_ids) == 3


def test_idle_ranks_sleep_and_listen_only_on_loopback(pair):
    def seconds(rank):
        return sum(rank.cpu_times()[:2])

    pair.ask("Hi")
    before = {rank: seconds(rank) for rank in ranks_of()}
    time.sleep(1)
    assert len(before) == 2
    for rank, used in before.items():
        assert seconds(rank) - used < 0.1  # the benchmark has the exact figure
        assert {c.laddr.ip for c in rank.net_connections()} <= {"127.0.0.1", "::1"}


def test_a_killed_rank_ends_the_streams_the_group_and_its_health(pair, monkeypatch):
    ranks, forward, steps = ranks_of(), pair.engine._executor.forward, itertools.count()

    def kill_in_mid_answer(plan):
        if next(steps) == 3:
            ranks[0].suspend()  # or it might report its broken collective first
            ranks[1].kill()
        return forward(plan)

    monkeypatch.setattr(pair.engine._executor, "forward", kill_in_mid_answer)
    with pytest.raises(UnavailableError):
        pair.ask("Hi", max_tokens=200)
    with pytest.raises(UnavailableError, match="rank 1 was ended by signal 9"):
        pair.engine.check_health()
    wait_for(lambda: not alive(ranks), 30)


@pytest.mark.parametrize(
    ("fault", "message"), [("hangs", "did not finish in 0.2 s"), ("corrupts", "the sum is wrong")]
)
def test_a_broken_first_all_reduce_names_the_remedy(tmp_path, monkeypatch, fault, message):
    released = threading.Event()
    faults = {"hangs": lambda _: released.wait(60), "corrupts": lambda values: values.zero_()}
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(dist, "all_reduce", faults[fault])
    group, timeout = ProcessGroup(ReferenceKernels(), 0, 1), 0.2 if fault == "hangs" else 60
    with pytest.raises(StartupError, match=f"first all-reduce .*{message}.*NCCL_P2P_DISABLE=1"):
        group.connect("nccl", str(tmp_path / "meeting"), timeout, lambda: None)
    released.set()
