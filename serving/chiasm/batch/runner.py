"""Sends a job's rows to a server, a bounded number at a time."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable
from typing import cast

import grpc
import msgspec

from chiasm.batch.results import Response, Result
from chiasm.batch.rows import Row
from chiasm.client.connection import Connection
from chiasm.v1 import inference_pb2 as pb
from chiasm.v1.inference_pb2_grpc import InferenceStub, OpenAIStub
from chiasm_engine.errors import InvalidRequestError, OverloadedError, UnavailableError

# A row may be what takes replicas down, so it is not sent for ever.
_MOST_TRIES = 2
_OUTAGE_SECONDS = 120


def _failure(row: Row, code: str, error: Exception) -> Result:
    return Result(row.id, row.custom_id, error={"code": code, "message": str(error)})


class Runner:
    def __init__(self, link: Connection) -> None:
        self._link = link
        self._channel = cast(grpc.aio.Channel, link.channel(grpc.aio))
        self._paused_until = 0.0

    async def run(
        self, rows: Iterable[Row], at_once: int, record: Callable[[Result], None]
    ) -> None:
        """Raises if the server cannot be used at all. The rows not yet recorded stay undone."""
        remaining = iter(rows)

        async def work() -> None:
            for row in remaining:
                record(await self._result(row))

        workers: list[asyncio.Task[None]] = []
        try:
            await self._is_healthy()
            workers += [asyncio.create_task(work()) for _ in range(at_once)]
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await self._channel.close()

    async def _is_healthy(self) -> bool:
        with self._link.explained():
            ask = InferenceStub(self._channel).GetStatus
            return (await ask(pb.StatusRequest(), **self._link.call_options)).healthy

    async def _wait_for_server(self) -> None:
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                if await self._is_healthy():
                    return
                raise UnavailableError("the server is not healthy")
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)

    async def _result(self, row: Row) -> Result:
        tries = 0
        while True:
            try:
                return await self._send(row)
            except InvalidRequestError as error:
                return _failure(row, "invalid_request", error)
            except OverloadedError as error:
                # All workers wait, or the others would take the room that was asked for.
                until = time.monotonic() + error.retry_after
                self._paused_until = max(self._paused_until, until)
            except UnavailableError as error:
                await self._wait_for_server()
                if (tries := tries + 1) == _MOST_TRIES:
                    return _failure(row, "server_error", error)

    async def _send(self, row: Row) -> Result:
        request = pb.OpenAIRequest(path=row.path, body=await asyncio.to_thread(row.body))
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause + random.uniform(0, 0.25))
        with self._link.explained():
            reply = await OpenAIStub(self._channel).Post(request, **self._link.call_options)
        response = Response(reply.status, reply.request_id, msgspec.Raw(reply.body))
        error = None if reply.status == 200 else msgspec.json.decode(reply.body)["error"]
        return Result(row.id, row.custom_id, response, error)
