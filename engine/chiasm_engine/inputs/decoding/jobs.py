"""The messages between a decoder process and its parent.

A frame is two little-endian 64-bit lengths, a MessagePack message, and a payload of raw bytes.
Each job is answered by any number of results and then by `Done` or `Refused`.
"""

import struct

from msgspec import Struct

from chiasm_engine.shapes import Size

FRAME_HEADER = struct.Struct("<QQ")


class Message(Struct, frozen=True, tag=True):
    pass


class ProbePicture(Message, frozen=True):
    pass


class CutPixels(Message, frozen=True):
    model_type: str
    recipe: bytes
    first_chunk: int
    end_chunk: int


class PictureHeader(Message, frozen=True):
    size: Size  # upright


class PixelsFollow(Message, frozen=True):
    shape: tuple[int, ...]


class Done(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    cause: str


Job = ProbePicture | CutPixels
Reply = PictureHeader | PixelsFollow | Done | Refused
