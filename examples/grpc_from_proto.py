"""A streaming client made from the proto alone. It needs grpcio-tools, and not chiasm.

python examples/grpc_from_proto.py 127.0.0.1:50051 photo.jpg "What is this?"
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc

PROTO = Path(__file__).parents[1] / "proto/chiasm/v1/inference.proto"


def main(address: str, photo: str, question: str) -> None:
    with tempfile.TemporaryDirectory() as stubs:
        outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO.parent}"]
        subprocess.run([*protoc, *outputs, PROTO.name], check=True)
        sys.path.insert(0, stubs)
        pb = importlib.import_module("inference_pb2")
        services = importlib.import_module("inference_pb2_grpc")

    parts = [pb.Part(image=pb.Image(data=Path(photo).read_bytes())), pb.Part(text=question)]
    request = pb.ChatRequest(
        messages=[pb.Message(role="user", parts=parts)],
        sampling=pb.Sampling(temperature=0, max_tokens=32),
    )
    with grpc.insecure_channel(address) as channel:
        for piece in services.InferenceStub(channel).ChatStream(request):
            print(piece.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
