"""A checkpoint opened for serving: all that is known of it without loading torch or weights."""

import hashlib
from functools import cached_property

import msgspec

from chiasm_engine.checkpoint import Checkpoint, locate
from chiasm_engine.errors import StartupError, UnavailableError
from chiasm_engine.host import usable_memory
from chiasm_engine.models.registry import family_class
from chiasm_engine.settings import ModelSettings


class Model:
    def __init__(self, settings: ModelSettings, *, weights: bool = True) -> None:
        """With `weights` off, downloads only the metadata: enough to check the settings."""
        folder = locate(settings.model, settings.revision, weights=weights)
        self.checkpoint = Checkpoint(folder, settings.hf_overrides)
        self.family = family_class(self.checkpoint.config.get("model_type"))(self.checkpoint)
        self.dtype = settings.dtype
        if scheme := self.checkpoint.config.get("quantization_config"):
            name = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            raise StartupError(f"the quantisation scheme {name!r} is not supported")
        shape = self.family.decoder_shape
        context = shape.context
        # One sequence's KV cache should leave most of the memory to the weights.
        affordable = usable_memory() // 4 // shape.kv_bytes_per_token // 1024 * 1024
        self.max_len = settings.max_model_len or min(context, max(affordable, 1024))
        if self.max_len > context:
            raise StartupError(
                f"--max-model-len {self.max_len} is more than the model's context of {context}"
            )
        # These open the same model in another process, without the network.
        self.settings = msgspec.structs.replace(
            settings, model=str(folder), revision=None, max_model_len=self.max_len
        )

    @cached_property
    def fingerprint(self) -> str:
        """Equal exactly when two processes' tokens and embeddings may be mixed."""
        return hashlib.sha256(self.checkpoint.digest() + self.dtype.encode()).hexdigest()[:32]

    def check_fingerprint(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise UnavailableError("the model changed while the request was under way")
