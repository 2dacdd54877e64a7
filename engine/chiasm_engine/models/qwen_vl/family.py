import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from chiasm_engine.config.checkpoint import Checkpoint, merged, parse_config
from chiasm_engine.config.shapes import Size, ceil_div
from chiasm_engine.errors import StartupError
from chiasm_engine.models.family import Layout, PlanContext, VideoSampling, VideoTiming
from chiasm_engine.models.qwen_vl import processing
from chiasm_engine.models.qwen_vl.base import FEWEST_VIDEO_TOKENS, VIDEO, QwenFamily
from chiasm_engine.models.qwen_vl.config import (
    TEXT_DEFAULTS,
    ProcessorConfig,
    Qwen2Vision,
    Qwen25Vision,
    QwenTextConfig,
    VideoProcessorConfig,
)

if TYPE_CHECKING:
    from chiasm_engine.layers.builder import LayerBuilder
    from chiasm_engine.layers.language import LanguageModel
    from chiasm_engine.layers.vision import StagedTower

# transformers' defaults: tokens in a pair of frames, and frames a second.
_VIDEO_TOKENS = (128, 768)
_VIDEO_FPS = 2.0


class QwenVL(QwenFamily):
    _vision: Qwen2Vision | Qwen25Vision

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        # Published files keep the text settings at the top. Overrides may use either place.
        values = merged(
            TEXT_DEFAULTS | config | (config.get("text_config") or {}), checkpoint.overrides
        )
        text = parse_config(values, QwenTextConfig)
        shape = text.language_shape(
            tied_head=text.tie_word_embeddings or bool(config.get("tie_word_embeddings"))
        )
        sections = tuple(text.rope.get("mrope_section", (16, 24, 24)))
        if len(sections) != 3 or sum(sections) != shape.heads.dim // 2:
            raise StartupError(f"mrope_section {list(sections)} does not fit the attention heads")
        self.language_shape = dataclasses.replace(shape, rope_sections=sections)

        vision = config.get("vision_config") or {}
        if config["model_type"] == "qwen2_vl":
            self._vision, self.coordinates = parse_config(vision, Qwen2Vision), "0-1000"
        else:
            self._vision, self.coordinates = parse_config(vision, Qwen25Vision), "processed_pixels"
        self._processor = parse_config(checkpoint.processor_config, ProcessorConfig, "processor")
        if (video := checkpoint.video_processor_config) is None:
            self._video = VideoProcessorConfig.like(self._processor)
        else:
            self._video = parse_config(video, VideoProcessorConfig, "video processor")

    def _video_areas(self, context: PlanContext) -> tuple[int, int]:
        least, most = (tokens * self._token_area for tokens in _VIDEO_TOKENS)
        layers = [layer.for_frames() for layer in context.options]
        return self._areas(*self._video.areas(least, most), context._replace(options=layers))

    def video_defaults(self) -> VideoSampling:
        video = self._video
        video.check_normalised_like(self._processor)
        return VideoSampling(video.fps or _VIDEO_FPS, video.num_frames or video.max_frames)

    def fitting_frames(self, context: PlanContext) -> int:
        least, _ = self._video_areas(context)
        chunks = max(1, context.video_tokens * self._token_area // least)
        return chunks * self._vision.temporal_patch_size

    def pick_frames(self, total: int, fps: float, sampling: VideoSampling) -> list[int]:
        per_chunk = self._vision.temporal_patch_size
        return processing.pick_frames(total, fps, sampling, per_chunk, self._video.min_frames)

    def plan_video(self, size: Size, timing: VideoTiming, context: PlanContext) -> Layout:
        step = self._vision.temporal_patch_size
        chunks = ceil_div(len(timing.indices), step)
        times = np.arange(chunks, dtype=np.float32)
        if isinstance(self._vision, Qwen25Vision):
            # In fp32 and in this order, as the reference does: the product is then truncated.
            seconds = np.float32(step / timing.sampled_fps)
            times *= seconds * np.float32(self._vision.tokens_per_second)
        # A long video gets smaller frames rather than a refusal.
        least, most = self._video_areas(context)
        share, side = context.video_tokens // chunks * self._token_area, self._vision.token_side
        if context.must_fit and share < least:
            smallest, _ = self._areas(FEWEST_VIDEO_TOKENS * self._token_area, most, context)
            least = max(share, smallest)
        size = processing.fit_area(size, side, least, max(least, min(most, share)))
        if least <= share < size.width * size.height:  # small frames are rounded upwards
            size = processing.fit_area(size, side, 0, share)
        return self._layout(VIDEO, size, len(timing.indices), tuple(map(int, times)))

    def build_language(self, build: "LayerBuilder") -> "LanguageModel":
        from chiasm_engine.models.qwen_vl.language import Qwen2

        return Qwen2(build, self.language_shape, "model", "lm_head")

    def build_tower(self, build: "LayerBuilder") -> "StagedTower":
        from chiasm_engine.models.qwen_vl.vision import QwenTower

        return QwenTower(
            build.at("visual"), self._vision, self._processor, self.language_shape.width
        )
