from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenizers.pre_tokenizers import ByteLevel

from chiasm_engine.checkpoint import Checkpoint, merged, parse_config
from chiasm_engine.errors import InvalidRequestError
from chiasm_engine.models.family import Family, Layout, Tower
from chiasm_engine.models.smolvlm import tiling
from chiasm_engine.models.smolvlm.config import LLAMA_DEFAULTS, Config, Options, ProcessorConfig
from chiasm_engine.shapes import Size
from chiasm_engine.validation import parse

if TYPE_CHECKING:
    from chiasm_engine.layers.builder import LayerBuilder


class SmolVLM(Family):
    image_placeholder = tiling.PLACEHOLDER
    vision_prefixes = ("model.vision_model.", "model.connector.")
    decoder_name = "model.text_model"

    cut_pixels = staticmethod(tiling.cut_pixels)

    def __init__(self, checkpoint: Checkpoint) -> None:
        values = merged({"text_config": LLAMA_DEFAULTS}, checkpoint.config)
        self._config = config = parse_config(values, Config)
        self._processor = parse_config(checkpoint.processor_config, ProcessorConfig, "processor")
        self.decoder_shape = config.text_config.decoder_shape(tied_head=config.tie_word_embeddings)
        label = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class", "")
        if values["model_type"] == "idefics3" and label.startswith("GPT2Tokenizer"):
            # transformers 5 rebuilds this tokenizer as GPT-2's, without the file's rule for
            # digits. The two differ only where several spaces or line breaks precede a digit.
            self.pre_tokenizer = ByteLevel(add_prefix_space=False)

    def _options(self, options: Mapping[str, Any]) -> Options:
        defaults = {name: getattr(self._processor, name) for name in Options.__struct_fields__}
        parsed = parse({**defaults, **options}, Options, "mm_processor_kwargs")
        if parsed.max_image_size.longest_edge != (tile := self._config.vision_config.image_size):
            raise InvalidRequestError(
                f"mm_processor_kwargs.max_image_size: this model's tiles are {tile} pixels wide"
            )
        return parsed

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._options(options)

    def plan_picture(self, size: Size, options: Mapping[str, Any]) -> Layout:
        resample, tile_tokens = self._processor.resample, self._config.tokens_per_tile
        return tiling.plan(size, self._options(options), resample, tile_tokens)

    def build_tower(self, build: "LayerBuilder") -> Tower:
        from chiasm_engine.models.smolvlm.tower import SmolVLMTower

        return SmolVLMTower(build, self._config, self._processor)
