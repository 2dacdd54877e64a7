"""Both kinds of Gemma 4 against transformers. Every prompt with media is longer than the window."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from chiasm.samples import PHOTO
from chiasm_engine.config.shapes import Heads, PagedKV, SharedKV
from chiasm_engine.core import limits
from chiasm_engine.errors import StartupError
from chiasm_engine.protocol.parts import VideoPart
from tests.support import workloads
from tests.support.gemma import WINDOW
from tests.support.gemma_oracle import GemmaOracle
from tests.support.media import png
from tests.support.oracle import check_alone_then_batched, check_batched, engine_configurations
from tests.support.published import family_of, unread_tensors
from tests.support.requirements import shared
from tests.support.stack import assert_twins, chat, fresh_salt, turn
from tests.support.traffic import assert_same_through_random_traffic

small_only = pytest.mark.parametrize("gemma", ["small"], indirect=True)

CASES = [
    chat("Hello there", max_tokens=WINDOW + 20),  # the answer outgrows the window
    chat(png(1, 170, 140), "What is this?"),
    chat(png(2, 30, 200), png(3, 900, 5), "And these?", options={"max_soft_tokens": 140}),
    chat(
        turn("system", "Be brief, ", "é 你好. "),
        turn("user", "First", VideoPart([png(4), png(5)], fps=0.015), png(6), "What happens?"),
        turn("assistant", "Nothing  much."),
        turn("user", "Why not? " * 8),
    ),
]


@pytest.fixture(scope="module")
def expectations(gemma):
    oracle = GemmaOracle(gemma)
    return [(request, oracle.expect(request)) for request in CASES]


@engine_configurations
def test_miniature_equals_transformers(new_stack, gemma, expectations, configuration):
    """Most of these token budgets are smaller than any of the images."""
    if configuration.get("max_num_batched_tokens") == 1:
        check_batched(new_stack(gemma, **configuration), expectations[:2])
    else:
        check_alone_then_batched(new_stack(gemma, **configuration), expectations)


def test_an_image_of_several_row_slices_equals_transformers(new_stack, gemma):
    request = chat(png(7, 400, 300), options={"max_soft_tokens": 280})  # 2,394 patches
    check_batched(new_stack(gemma), [(request, GemmaOracle(gemma).expect(request))])


def test_warm_equals_cold_as_a_conversation_grows(new_stack, gemma):
    stack, turns, previous = new_stack(gemma), [turn("system", "Look closely. " * 6)], 0
    for step in range(3):
        turns.append(turn("user", png(step), "What now?"))
        warm = stack.ask(*turns)
        assert_twins(warm, stack.ask(*turns, salt=fresh_salt()))
        assert warm.summary.cached_tokens >= previous - 32
        previous = len(warm.summary.prompt_token_ids)
        turns.append(turn("assistant", "Click."))
    other = [turns[0], turn("user", png(9), "And here?")]
    warm = stack.ask(*other)
    assert warm.summary.cached_tokens > WINDOW
    assert_twins(warm, stack.ask(*other, salt=fresh_salt()))


def test_random_traffic_changes_no_answer(new_stack, gemma, monkeypatch):
    calm = new_stack(gemma, enable_prefix_caching=False)
    monkeypatch.setattr(limits, "_MOST_BLOCKS", 4)  # beyond one sequence's
    monkeypatch.setattr(limits, "_MOST_SNAPSHOTS", 5)
    busy = new_stack(gemma, max_model_len=192, max_num_batched_tokens=24)
    assert_same_through_random_traffic(busy, calm, seed=0)


@small_only
def test_audio_and_the_keys_of_sharing_layers_are_left_unread(
    new_stack, gemma, expectations, tmp_path
):
    folder = shutil.copytree(gemma, tmp_path / "model")
    names = [
        "model.audio_tower.output_proj.weight",
        "model.embed_audio.embedding_projection.weight",
    ]
    names += [f"model.language_model.layers.4.self_attn.{n}.weight" for n in ("k_proj", "k_norm")]
    tensors = load_file(gemma / "model.safetensors") | {name: torch.ones(3) for name in names}
    save_file(tensors, folder / "model.safetensors")
    check_batched(new_stack(folder), expectations[1:2])


@small_only
@pytest.mark.parametrize(
    ("part", "values", "named"),
    [
        ("text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("text", {"attention_bias": True}, "attention_bias"),
        ("text", {"layer_types": ["chunked_attention"] * 5}, "layer_types"),
        ("text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("text", {"per_layer_config": {"2": {"sliding_window": 9}}}, "sliding_window"),
        ("text", {"per_layer_config": {"2": {"head_dim": 32}}}, "per_layer_config"),
        ("text", {"enable_moe_block": True}, "top_k_experts"),
        ("text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("text", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("text", {"rope_parameters": {"full_attention": {"factor": 8}}}, "factor"),
        ("vision", {"patch_size": 8}, "patch_size"),
        ("vision", {"num_key_value_heads": 1}, "num_key_value_heads"),
    ],
)
def test_a_config_value_that_would_not_be_obeyed_is_named(gemma, part, values, named):
    with pytest.raises(StartupError, match=named):
        workloads.open_model(gemma, hf_overrides={f"{part}_config": values})


def test_the_published_configs_describe_each_layers_state():
    small, large = (
        family_of(shared(f"models/published/gemma-4-{size}")).language_shape
        for size in ("E2B-it", "26B-A4B")
    )
    assert small.states[13:15] == (PagedKV(Heads(8, 1, 256), 512), PagedKV(Heads(8, 1, 512)))
    assert small.states[15:] == (*[SharedKV(13)] * 4, SharedKV(14)) * 4
    assert large.states == (*[PagedKV(Heads(16, 8, 256), 1024)] * 5, PagedKV(Heads(16, 2, 512))) * 5
    assert (small.whole_chunk_tokens, large.whole_chunk_tokens) == (0, 1120)
    assert (small.per_layer_width, large.per_layer_width) == (35 * 256, 0)


@pytest.mark.parametrize("size", ["E2B-it", "26B-A4B"])
def test_the_published_configs_load_the_tensors_that_transformers_has(size):
    folder = shared(f"models/published/gemma-4-{size}")
    config = transformers.Gemma4Config.from_dict(json.loads((folder / "config.json").read_text()))
    with torch.device("meta"):
        model = transformers.Gemma4ForConditionalGeneration(config)
    shapes = {name: t.shape for name, t in model.state_dict().items() if name != "lm_head.weight"}
    assert unread_tensors(folder, shapes) == {name for name in shapes if "audio" in name}


def test_real_weights_equal_transformers(new_stack, real_weights):
    name = "google/gemma-4-E2B-it"
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"the weights are unavailable: `hf download {name}` makes this test run")
    folder = real_weights(name)
    request = chat(PHOTO.read_bytes(), "What is in this photo?")
    expected = GemmaOracle(folder).expect(request)
    check_batched(new_stack(folder), [(request, expected)], tolerance=5e-3)
