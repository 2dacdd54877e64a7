"""Reaching a server over gRPC."""

import contextlib
from collections.abc import Iterator

import grpc

from chiasm.v1.inference_pb2_grpc import InferenceStub
from chiasm_engine.errors import ChiasmError


def explain_failure(error: grpc.RpcError, address: str) -> ChiasmError:
    details = error.details() or error.code().name
    if error.code() is grpc.StatusCode.UNAVAILABLE and details.startswith("failed to connect"):
        return ChiasmError(f"no server answers at {address}; is `chiasm serve` running?")
    return ChiasmError(details)


@contextlib.contextmanager
def connect(address: str) -> Iterator[InferenceStub]:
    with grpc.insecure_channel(address) as channel:
        try:
            yield InferenceStub(channel)
        except grpc.RpcError as error:
            raise explain_failure(error, address) from error
