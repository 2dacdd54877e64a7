import dataclasses
from typing import Literal

from msgspec import Struct, field

from chiasm_engine.config.shapes import (
    ExpertsShape,
    LanguageShape,
    LatentKV,
    LatentShape,
    Routing,
    Size,
    ceil_div,
)
from chiasm_engine.errors import StartupError
from chiasm_engine.models.common_config import Count, PixelConfig, TextConfig

# The official code's. transformers' DeepseekV2Config has others.
TEXT_DEFAULTS = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


class LanguageConfig(TextConfig, kw_only=True):
    tie_word_embeddings: bool = False
    use_mla: bool = True
    q_lora_rank: int | None = 1536
    kv_lora_rank: int | None = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    n_routed_experts: Count | None = None
    n_shared_experts: int | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count = 1407
    first_k_dense_replace: int = 0
    moe_layer_freq: Literal[1] = 1
    n_group: Literal[1] | None = None
    topk_method: Literal["greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0

    @property
    def latent(self) -> LatentShape | None:
        if not self.use_mla:
            return None
        if self.q_lora_rank is not None or not self.kv_lora_rank or self.kv_lora_rank % 4:
            raise StartupError("MLA needs a null q_lora_rank, and a kv_lora_rank that 4 divides")
        return LatentShape(self.kv_lora_rank, self.qk_rope_head_dim, self.v_head_dim)

    def shape(self) -> LanguageShape:
        shape = self.language_shape(tied_head=self.tie_word_embeddings)
        if shape.yarn:  # DeepSeek's own variant also rescales the scores
            raise StartupError("the rotary scaling 'yarn' is not supported for DeepSeek-VL2")
        shape = dataclasses.replace(shape, experts=self._experts())
        if not (latent := self.latent):
            return shape
        states = (LatentKV(latent.rank + latent.rope_dim),) * shape.layers
        heads = shape.heads._replace(dim=self.qk_nope_head_dim)
        return dataclasses.replace(shape, states=states, heads=heads)

    def _experts(self) -> ExpertsShape | None:
        if self.n_routed_experts is None:
            return None
        if not 1 <= (active := self.num_experts_per_tok or 0) <= self.n_routed_experts:
            raise StartupError("num_experts_per_tok must be from 1 to n_routed_experts")
        sigmoid, normalise = self.scoring_func == "sigmoid", self.norm_topk_prob and active > 1
        return ExpertsShape(
            first_layer=self.first_k_dense_replace,
            total=self.n_routed_experts,
            width=self.moe_intermediate_size,
            shared_width=(self.n_shared_experts or 0) * self.moe_intermediate_size,
            routing=Routing(active, sigmoid, normalise, self.routed_scaling_factor),
            choice_bias=self.topk_method == "noaux_tc",
        )


class VisionConfig(Struct):
    image_size: Count = 384
    patch_size: Count = 16
    width: Count = 1024
    layers: Count = 24
    heads: Count = 16
    mlp_ratio: float = 4


class ProjectorConfig(Struct):
    projector_type: Literal["downsample_mlp_gelu"] = "downsample_mlp_gelu"
    depth: Literal[2] = 2
    mlp_ratio: Count = 1
    downsample_ratio: Count = 2


class Config(Struct):
    language_config: LanguageConfig
    vision_config: VisionConfig = field(default_factory=VisionConfig)
    projector_config: ProjectorConfig = field(default_factory=ProjectorConfig)
    tile_tag: Literal["2D"] = "2D"
    global_view_pos: Literal["head"] = "head"

    @property
    def tile_side(self) -> int:
        """The tokens along one side of a tile."""
        patches = self.vision_config.image_size // self.vision_config.patch_size
        return ceil_div(patches, self.projector_config.downsample_ratio)


class ProcessorConfig(PixelConfig, kw_only=True):
    candidate_resolutions: tuple[Size, ...]
    normalize: Literal[True] = True


class Options(Struct, forbid_unknown_fields=True):
    """The official processor has none."""
