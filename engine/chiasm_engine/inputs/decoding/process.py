"""A decoder process: answers jobs on the socket that it inherits, until its parent is gone."""

import contextlib
import io
import signal
import socket
import sys
import warnings
from collections.abc import Iterator

import numpy as np
from msgspec import msgpack
from PIL import Image

from chiasm_engine.errors import InvalidRequestError, one_line
from chiasm_engine.inputs.decoding import jobs, pictures
from chiasm_engine.models.registry import family_class

_NO_PAYLOAD = memoryview(b"")


def _results(job: jobs.Job, data: bytes) -> Iterator[tuple[jobs.Reply, memoryview]]:
    match job:
        case jobs.ProbePicture():
            yield jobs.PictureHeader(pictures.upright_size(data)), _NO_PAYLOAD
        case jobs.CutPixels():
            chunks = range(job.first_chunk, job.end_chunk)
            cut = family_class(job.model_type).cut_pixels
            for pixels in cut(pictures.decode(data), job.recipe, chunks):
                yield jobs.PixelsFollow(pixels.shape), np.ascontiguousarray(pixels).data.cast("B")


def _replies(job: jobs.Job, data: bytes) -> Iterator[tuple[jobs.Reply, memoryview]]:
    try:
        yield from _results(job, data)
    except InvalidRequestError as error:
        yield jobs.Refused(str(error)), _NO_PAYLOAD
    except Exception as error:  # decoders answer damaged files with every kind of exception
        yield jobs.Refused(f"the file cannot be decoded: {one_line(error)[:200]}"), _NO_PAYLOAD
    else:
        yield jobs.Done(), _NO_PAYLOAD


def _serve_one(connection: socket.socket, incoming: io.BufferedReader) -> bool:
    header = incoming.read(jobs.FRAME_HEADER.size)
    if len(header) < jobs.FRAME_HEADER.size:
        return False
    job, data = map(incoming.read, jobs.FRAME_HEADER.unpack(header))
    for reply, payload in _replies(msgpack.decode(job, type=jobs.Job), data):
        message = msgpack.encode(reply)
        connection.sendall(jobs.FRAME_HEADER.pack(len(message), len(payload)) + message)
        connection.sendall(payload)
    return True


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    warnings.simplefilter("ignore")
    Image.MAX_IMAGE_PIXELS = None  # the parent checks its own limit against the header
    connection = socket.socket(fileno=int(sys.argv[1]))
    incoming = connection.makefile("rb")
    with contextlib.suppress(ConnectionError):
        while _serve_one(connection, incoming):
            pass


if __name__ == "__main__":
    main()
