"""Rank 0's end of the side channel: it uploads embeddings, or runs the encoder that makes them."""

import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from torch import Tensor

from chiasm_engine.config.devices import Placement
from chiasm_engine.config.heap import freeze_start_up_objects
from chiasm_engine.errors import StartupError
from chiasm_engine.executor import messages
from chiasm_engine.executor.ring import RingReader, RingWriter
from chiasm_engine.models.model import Model
from chiasm_engine.platforms.interface import Platform
from chiasm_engine.worker.embeddings import EmbeddingStore, as_tensor
from chiasm_engine.worker.vision import VisionWorker


class SideThread:
    def __init__(
        self, model: Model, store: EmbeddingStore, open_vision: Callable[[Placement], Platform]
    ) -> None:
        self._model, self._store, self._open_vision = model, store, open_vision
        self._vision: VisionWorker | None = None

    def serve(self, reader: RingReader, writer: RingWriter) -> NoReturn:
        calls = messages.Codec[messages.Call](messages.Call)
        answers = messages.Codec[messages.Answer](messages.Answer)
        while True:
            call = calls.decode(reader.receive())
            for handle in call.released:
                self._store.release(handle)
            try:
                answer = self._answer(call.work)
            except StartupError as error:
                answer = messages.Failed(str(error))
            except Exception:  # such as an image too large for the memory: the steps go on
                traceback.print_exc()
                answer = messages.Failed("the worker failed; the server's log has the cause")
            writer.send(answers.encode(answer))

    def _answer(self, work: messages.Work) -> messages.Answer:
        match work:
            case messages.Upload():
                return self._keep([as_tensor(work.embeddings)])
            case messages.Encode():
                assert self._vision is not None
                return self._keep(self._vision.encode_on_device(work.chunks))
            case messages.LoadEncoder():
                (platform := self._open_vision(work.placement)).enter_thread()
                self._vision = VisionWorker(self._model, platform, work.settings)
                freeze_start_up_objects()
                return messages.EncoderLoaded(self._vision.limits)

    def _keep(self, chunks: Sequence[Tensor | None]) -> messages.Stored:
        return messages.Stored(
            [
                None if rows is None else (self._store.add(rows), tuple(rows.shape), rows.nbytes)
                for rows in chunks
            ]
        )
