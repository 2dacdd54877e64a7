"""Decoder processes that are killed, abandoned or crowded, and documents that they share."""

import asyncio
import contextlib
import errno
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from chiasm_engine.config.media_settings import MediaDecoderSettings
from chiasm_engine.errors import UnavailableError
from chiasm_engine.media.decoding import jobs, pool, shared_documents
from chiasm_engine.media.decoding.handles import ForkServer, MediaDecoder
from chiasm_engine.media.decoding.slots import HeadStarts, Slots
from chiasm_engine.protocol.parts import PdfPart
from tests.support.media import encoded, image, pdf, png
from tests.support.stack import chat, until

PROBE = jobs.ProbeImage(10**8, [(1, None)], 1)
PAGES = [image(seed) for seed in range(4)]
LARGE = 10**8


@pytest.fixture
def decoders():
    with contextlib.closing(pool.MediaDecoderPool(MediaDecoderSettings())) as started:
        yield started


@pytest.fixture
def photo(stack):
    """Its 101 tiles do not fit in a socket, so its decoder stays at work until they are read."""
    prepared = stack.prepare(chat(png(1, 640, 640), options={"size": {"longest_edge": 640}}))
    return prepared.request.media[0], mock.AsyncMock(return_value=png(1, 640, 640))


def tiles(decoders, item, read):
    return decoders.pixels("idefics3", item, read, range(len(item.chunks)))


async def collect(stream):
    return [pixels async for pixels in stream]


def test_a_decoder_reuses_its_memory_from_one_image_to_the_next(run, stack, decoders):
    data = encoded(image(1, 1000, 1000), "JPEG")
    options = {"size": {"longest_edge": 990}, "do_image_splitting": False}
    item = stack.prepare(chat(data, options=options)).request.media[0]

    def page_faults_after_decoding():
        run(collect(tiles(decoders, item, mock.AsyncMock(return_value=data))))
        (pid,) = decoders.pids
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])

    *_, before, after = (page_faults_after_decoding() for _ in range(6))
    assert after - before < 300  # the decoded image alone fills 977 pages


def kill_when_sent(monkeypatch, times):
    send, kills = MediaDecoder.send, iter(range(times))

    async def kill_and_send(decoder, *job):
        if next(kills, None) is not None:
            os.kill(decoder.pid, signal.SIGKILL)
        await send(decoder, *job)

    monkeypatch.setattr(MediaDecoder, "send", kill_and_send)


def test_a_killed_decoder_is_retried_once_and_is_never_the_callers_fault(
    run, decoders, monkeypatch
):
    kill_when_sent(monkeypatch, 3)
    with pytest.raises(UnavailableError, match="killed twice"):
        run(decoders.probe(PROBE, png(1)))
    assert [header.size for header in run(decoders.probe(PROBE, png(1)))] == [(96, 72)]


def test_a_decoder_killed_midway_loses_and_doubles_no_chunk(run, decoders, photo):
    async def interrupted():
        stream = tiles(decoders, *photo)
        first = await anext(stream)
        os.kill(decoders.pids[0], signal.SIGTERM)
        return [first, *await collect(stream)]

    assert np.array_equal(run(interrupted()), run(collect(tiles(decoders, *photo))))
    assert photo[1].await_count == 3


def test_work_for_a_caller_who_has_gone_ends(run, decoders, photo):
    async def scenario():
        (pid,) = decoders.pids
        os.kill(pid, signal.SIGSTOP)
        caller = asyncio.create_task(collect(tiles(decoders, *photo)))
        await until(lambda: decoders._busy)
        caller.cancel()
        await until(lambda: not psutil.pid_exists(pid))

    run(scenario())
    assert len(run(collect(tiles(decoders, *photo)))) == len(photo[0].chunks)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_burst_starts_no_interpreter_and_closing_ends_every_process(run, decoders, photo):
    async def burst():
        streams = [tiles(decoders, *photo) for _ in range(4)]
        await asyncio.gather(*map(anext, streams))
        await asyncio.gather(*map(collect, streams))

    run(burst())
    server, forks = psutil.Process(decoders._fork_server.process.pid), decoders.pids
    family = [server, *server.children()]
    assert sorted(process.pid for process in family[1:]) == sorted(forks)
    assert len(forks) == 4
    os.kill(forks[0], signal.SIGSTOP)
    decoders.close()
    run(until(lambda: all(map(has_ended, family))))


def test_a_killed_fork_server_takes_its_decoders_along_and_loses_no_chunk(run, decoders, photo):
    async def interrupted():
        stream = tiles(decoders, *photo)
        first, decoder = await anext(stream), psutil.Process(decoders.pids[0])
        decoder.suspend()
        decoders._fork_server.process.kill()
        await until(lambda: has_ended(decoder))
        return [first, *await collect(stream)]

    assert np.array_equal(run(interrupted()), run(collect(tiles(decoders, *photo))))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_server_that_ends_fails_no_request(run, decoders, photo, monkeypatch, ending):
    # A killed process looks alive until it is next scheduled, which on a busy host is late.
    monkeypatch.setattr(MediaDecoder, "is_alive", True)

    async def interrupted():
        streams = [tiles(decoders, *photo) for _ in range(4)]
        firsts = [await anext(stream) for stream in streams]
        rests = [await collect(stream) for stream in streams[:2]]  # their decoders are now idle
        decoders._fork_server.process.send_signal(ending)
        await until(lambda: decoders._fork_server.process.poll() is not None)
        rests += await asyncio.gather(*map(collect, streams[2:]))
        return [[first, *rest] for first, rest in zip(firsts, rests, strict=True)]

    pictures = run(interrupted())
    assert np.array_equal(pictures[:2], pictures[2:])
    assert photo[1].await_count == 6


def test_a_fork_server_that_could_not_start_is_started_for_the_next_job(run, decoders):
    decoders._fork_server.process.kill()
    decoders._fork_server.process.wait()
    no_files = OSError(errno.EMFILE, "Too many open files")
    failing = mock.patch.object(ForkServer, "_start", side_effect=no_files)
    with failing, pytest.raises(OSError, match="Too many"):
        run(decoders.probe(PROBE, png(1)))
    assert [header.size for header in run(decoders.probe(PROBE, png(1)))] == [(96, 72)]


def test_closing_fails_a_job_that_waits_for_its_decoder(run, decoders):
    async def scenario():
        os.kill(decoders.pids[0], signal.SIGSTOP)
        job = asyncio.create_task(decoders.probe(PROBE, png(1)))
        await until(lambda: decoders._busy)
        decoders.close()
        await job

    with pytest.raises(UnavailableError, match="shut down"):
        run(scenario())


def test_a_small_image_passes_the_large_ones_that_wait(run, decoders, photo):
    item, read = photo
    order = []

    async def scenario():
        async def stuck():  # in a slot, as if its decoding took long
            order.append("large")
            await asyncio.Future()

        large = replace(item, pixels=LARGE)
        crowd = [asyncio.create_task(collect(tiles(decoders, large, stuck))) for _ in range(500)]
        await until(lambda: order)
        assert len(await collect(tiles(decoders, item, read))) == len(item.chunks)
        started = len(order)
        for task in crowd:
            task.cancel()
        await asyncio.wait(crowd)
        assert len(order) == started < len(crowd)

    run(asyncio.wait_for(scenario(), 120))


def test_each_size_has_a_slot_that_larger_jobs_cannot_take_and_all_get_their_turn(run):
    slots, started, release = Slots(1, 10, 100), [], asyncio.Event()
    sizes = [500, 501, 50, 51, 5, 6]

    async def job(size):
        async with slots.take(size):
            started.append(size)
            await release.wait()

    async def scenario():
        together = asyncio.gather(*map(job, sizes))
        await until(lambda: started)
        assert started == [500, 50, 5]
        release.set()
        await together

    run(scenario())
    assert sorted(started) == sorted(sizes)


def test_a_head_start_holds_up_only_jobs_of_like_size_and_never_for_long(run):
    async def scenario(seconds, ends_early):
        starts, started = HeadStarts(1, seconds), []

        async def job(size):
            async with starts.take(size) as let_next:
                started.append(size)
                if ends_early:
                    let_next()
                await until(lambda: len(started) == 3)

        await asyncio.gather(*map(job, [1000, 1001, 5]))
        return started

    assert run(scenario(0.01, ends_early=False)) == [1000, 5, 1001]
    assert run(scenario(1000, ends_early=True)) == [1000, 1001, 5]


@pytest.mark.parametrize(
    "data",
    [
        pdf([page.copy() for page in PAGES]),  # saving leaves its options on an image
        encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:], compression="tiff_lzw"),
    ],
    ids=["PDF", "TIFF"],
)
def test_the_pages_of_a_large_document_share_one_read_of_it(stack, monkeypatch, data):
    items = stack.prepare(chat(PdfPart(data))).request.media
    read = mock.AsyncMock(return_value=data)

    async def pages():
        streams = (tiles(stack.decoders, item, read) for item in items)
        return await asyncio.gather(*map(collect, streams))

    sent_each_time = stack.run(pages())
    monkeypatch.setattr(shared_documents, "_LEAST_BYTES", 0)
    read.reset_mock()
    assert np.array_equal(stack.run(pages()), sent_each_time)
    assert read.await_count == 1


def test_shared_documents_are_bounded_and_let_go(run, monkeypatch):
    monkeypatch.setattr(shared_documents, "_LEAST_BYTES", 0)
    monkeypatch.setattr(shared_documents, "_MOST_BYTES", 10)
    documents, read = shared_documents.SharedDocuments(), mock.AsyncMock(return_value=b"four")
    for key in (b"a", b"b", b"a", b"c", b"a"):
        run(documents.get(key, read))
    assert read.await_count == 3
    monkeypatch.setattr(shared_documents, "_KEPT_SECONDS", 0)
    link = f"/proc/self/fd/{run(documents.get(b'b', read)).fileno()}"
    assert read.await_count == 4
    run(until(lambda: "chiasm-document" not in os.path.realpath(link)))
    documents.close()
