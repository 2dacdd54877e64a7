"""`chiasm serve`: checks what it can at once, then starts the platform phase by phase."""

import argparse
import contextlib
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import msgspec

from chiasm.cli.ask import print_answer
from chiasm.client.grpc_client import Client
from chiasm.defaults import DEFAULT_ADDRESS
from chiasm.deployment.embedded import embedded_ray, wait_while_ray_lives
from chiasm.fronts.ports import address, check_ports
from chiasm.samples import PHOTO
from chiasm.settings import FIELDS, Settings, settings_from
from chiasm.settings_file import read_settings_file
from chiasm.sources.reader import UrlReader
from chiasm_engine.errors import ChiasmError, InvalidRequestError, StartupError
from chiasm_engine.inputs.media_options import split_options
from chiasm_engine.kernels.native.library import MISSING_WARNING, best_library
from chiasm_engine.model import Model
from chiasm_engine.scheduler.limits import limits_for

_DEMO_QUESTION = "Describe this photo in two sentences."


class _Progress:
    def __init__(self) -> None:
        self._started = time.monotonic()

    def __call__(self, message: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone, and we must still stop
            print(f"[{time.monotonic() - self._started:5.1f} s] {message}", file=sys.stderr)


def _check_model(settings: Settings) -> None:
    """Finds what the replicas would refuse, before the weights are downloaded."""
    model = Model(settings.model, weights=False)
    limits_for(settings.language, model.family.decoder_shape, model.max_len)
    UrlReader(settings.sources)
    try:
        split_options(model.family, settings.intake.mm_processor_kwargs, {})
    except InvalidRequestError as error:
        raise StartupError(str(error)) from error


def _with_local_model(settings: Settings) -> Settings:
    """Downloads once, here, so that every replica loads the same files without the network."""
    model = Model(settings.model)
    model.checkpoint.digest()  # refuses missing and truncated weights
    replace, name = msgspec.structs.replace, settings.front.served_model_name
    return replace(
        settings,
        model=replace(
            settings.model,
            model=str(model.checkpoint.folder),
            revision=None,
            max_model_len=model.max_len,
        ),
        front=replace(settings.front, served_model_name=name or settings.model.model),
    )


def _demonstrate(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.front.host, settings.front.host)
    target = address(host, settings.front.grpc_port)
    print(f"\nPhoto: {PHOTO}\nQuestion: {_DEMO_QUESTION}\nAnswer: ", end="", flush=True)
    try:
        with Client(target) as client:
            print_answer(client.stream([PHOTO, _DEMO_QUESTION], temperature=0, max_tokens=96))
    except ChiasmError as error:
        print(f"failed: {error}")

    program = "chiasm" if shutil.which("chiasm") == sys.argv[0] else sys.argv[0]
    command = [sys.executable, "-m", "chiasm"] if Path(program).suffix == ".py" else [program]
    command += ["ask", *([] if target == DEFAULT_ADDRESS else ["--address", target])]
    command += ["--image", str(PHOTO), "What time of day is it?"]
    print(f"\nAsk the next question from another terminal:\n  {shlex.join(command)}\n", flush=True)


def run(options: argparse.Namespace) -> None:
    values = read_settings_file(options.config) if options.config else {}
    values |= {name: value for name, value in vars(options).items() if name in FIELDS}
    settings, say = settings_from(values), _Progress()
    front = settings.front
    check_ports(front)
    _check_model(settings)
    if best_library() is None:
        say(f"Warning: {MISSING_WARNING}")
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)

    say(f"Fetching {settings.model.model}")
    settings = _with_local_model(settings)
    say("Starting Ray")
    with embedded_ray() as folder:
        from chiasm.deployment.application import RunningApplication

        context = settings.model.max_model_len
        say(f"Starting replicas and loading weights, for a context of {context} tokens")
        application = RunningApplication(settings, folder, lambda role: say(f"  {role} started"))
        with contextlib.suppress(KeyboardInterrupt):
            grpc, http = (address(front.host, port) for port in (front.grpc_port, front.http_port))
            say(f"Ready: gRPC at {grpc}, HTTP at http://{http}/v1. Ctrl-C stops the server.")
            if options.demo:
                _demonstrate(settings)
            wait_while_ray_lives(folder)
        with contextlib.suppress(KeyboardInterrupt):
            say("Finishing open requests. Ctrl-C again stops at once.")
            application.drain()
    say("Stopped")
