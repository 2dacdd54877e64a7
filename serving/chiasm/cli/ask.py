"""`chiasm ask`: one question over gRPC. The answer goes to stdout, and nothing else does."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chiasm.connection import connect
from chiasm.v1 import inference_pb2 as pb
from chiasm_engine.errors import ChiasmError


def print_answer(
    address: str,
    messages: Sequence[pb.Message],
    sampling: pb.Sampling,
    processor_options: Mapping[str, Any],
    prefix: str = "",
) -> None:
    request = pb.ChatRequest(messages=messages, sampling=sampling)
    request.mm_processor_kwargs.update(processor_options)
    started = False
    with connect(address) as server:
        try:
            for piece in server.ChatStream(request):
                if text := piece.text if started else piece.text.lstrip():
                    print(text if started else prefix + text, end="", flush=True)
                    started = True
        finally:
            if started:
                print()
    if piece.finish_reason == pb.FINISH_REASON_LENGTH:
        print(f"(cut off after {piece.usage.completion_tokens} tokens)", file=sys.stderr)


def _read(name: str) -> bytes:
    try:
        return Path(name).read_bytes()
    except OSError as error:
        raise ChiasmError(f"cannot read {name}: {error.strerror}") from error


def run(options: argparse.Namespace) -> None:
    parts = [pb.Part(image=pb.Image(data=_read(name))) for name in options.image]
    try:
        messages = [pb.Message(role="user", parts=[*parts, pb.Part(text=options.question)])]
        if options.system:
            messages.insert(0, pb.Message(role="system", parts=[pb.Part(text=options.system)]))
        sampling = pb.Sampling(
            max_tokens=options.max_tokens, temperature=options.temperature, seed=options.seed
        )
    except ValueError as error:  # text that is not Unicode, or a number that is too large
        raise ChiasmError(f"cannot send the question: {error}") from error
    print_answer(options.address, messages, sampling, options.mm_processor_kwargs)
