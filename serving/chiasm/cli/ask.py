"""`chiasm ask`: one question over gRPC. The answer goes to stdout, and nothing else does."""

import argparse
import sys
from collections.abc import Iterable

from chiasm.client.grpc_client import Client
from chiasm.client.media import Image, Pdf, Video
from chiasm.client.reply import Reply


def print_answer(pieces: Iterable[Reply]) -> tuple[str, Reply]:
    """Returns the whole text, and the last piece."""
    answer = ""
    try:
        for piece in pieces:
            text = piece.text if answer else piece.text.lstrip()
            print(text, end="", flush=True)
            answer += text
    finally:
        if answer:
            print()
    if piece.finish_reason == "length":
        print(f"(cut off after {piece.usage.completion_tokens} tokens)", file=sys.stderr)
    return answer, piece


def _media(kind: str, source: str, options: argparse.Namespace) -> Image | Video | Pdf:
    limits = {"detail": options.detail, "max_pixels": options.max_pixels}
    if kind == "video":
        return Video(source, fps=options.fps, max_frames=options.max_frames, **limits)
    if kind == "pdf":
        return Pdf(source, pages=options.pages, dpi=options.dpi, **limits)
    return Image(source, **limits)


def run(options: argparse.Namespace) -> None:
    media = [_media(kind, source, options) for kind, source in options.media]
    messages = [{"role": "user", "content": [*media, options.question]}]
    if options.system:
        messages.insert(0, {"role": "system", "content": [options.system]})
    with Client(options.address) as client:
        pieces = client.stream(
            messages,
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            seed=options.seed,
            mm_processor_kwargs=options.mm_processor_kwargs,
        )
        print_answer(pieces)
