"""Qwen3-VL against transformers, on miniatures and on the published metadata."""

import dataclasses
import json
import random
import shutil

import pytest

from chiasm.client.boxes import find_boxes
from chiasm.samples import PHOTO
from chiasm_engine.config.checkpoint import Checkpoint, merged
from chiasm_engine.config.shapes import Size
from chiasm_engine.errors import StartupError
from chiasm_engine.kernels.reference import ReferenceKernels
from chiasm_engine.models.family import PlanContext, VideoSampling, VideoTiming
from chiasm_engine.models.qwen3_vl.family import Qwen3VL
from chiasm_engine.protocol.parts import ImagePart, PdfPart, VideoPart
from tests.support import qwen3
from tests.support.media import encoded, image, pdf, png, video
from tests.support.oracle import check_alone_then_batched, check_batched
from tests.support.published import family_of, unread_tensors
from tests.support.qwen3_oracle import Qwen3Oracle, reference_frames, reference_size
from tests.support.requirements import shared
from tests.support.stack import Stack, assert_twins, chat, turn


def frames(count, fps, first=0):
    return VideoPart([png(first + n, 150, 100) for n in range(count)], fps=fps)


CASES = {
    "text": chat("Hello there"),
    "image": chat(png(1, 200, 100), "What is it?"),
    "limits": chat(
        ImagePart(png(2, 900, 300), max_pixels=50_000), ImagePart(png(3, 9, 20), min_pixels=9000)
    ),
    "video": chat(frames(7, fps=0.75), "What happens?"),
    "mixture": chat(
        turn("user", frames(1, fps=2), frames(2, fps=3), png(4, 60, 200), "then", frames(6, 4, 20)),
        turn("assistant", '[{"bbox_2d": [1, 2, 3, 4]}]'),
        turn("user", png(5), "And this?"),
    ),
}


def expectations_for(folder):
    oracle, sampling = Qwen3Oracle(folder), {"top_logprobs": 20}
    requests = {k: dataclasses.replace(r, sampling=r.sampling | sampling) for k, r in CASES.items()}
    return {name: (request, oracle.expect(request)) for name, request in requests.items()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Each kind's folder, and what transformers answers."""
    folders = {
        kind: qwen3.miniature(tmp_path_factory.mktemp(kind), experts=kind == "moe", published=True)
        for kind in ("dense", "moe")
    }
    return {kind: (folder, expectations_for(folder)) for kind, folder in folders.items()}


@pytest.fixture(scope="module")
def dense(published):
    return published["dense"][0]


@pytest.fixture(scope="module")
def stack(run, dense):
    stack = Stack(run, dense, max_model_len=1024)
    yield stack
    stack.close()


@pytest.mark.parametrize(
    ("kind", "configuration"),
    [
        ("dense", {}),
        ("dense", {"max_num_batched_tokens": 1}),
        ("dense", {"kernels": ReferenceKernels, "max_num_batched_tokens": 50}),
        ("dense", {"static_shapes": True, "skip_warmup": True}),
        ("moe", {"max_num_batched_tokens": 7, "embedding_window_bytes": 1}),
        ("moe", {"tensor_parallel_size": 2, "max_num_batched_tokens": 23}),
    ],
    ids=["defaults", "1 token", "reference", "static shapes", "experts, no window", "2 ranks"],
)
def test_miniature_equals_transformers_cold_and_warm(new_stack, published, kind, configuration):
    folder, expectations = published[kind]
    check_alone_then_batched(new_stack(folder, **configuration), list(expectations.values()))


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_the_layout_that_transformers_saves_today_loads(new_stack, tmp_path, published, kind):
    folder = qwen3.miniature(tmp_path, experts=kind == "moe", published=False)
    check_batched(new_stack(folder), list(published[kind][1].values()))


def test_an_image_of_several_row_slices_equals_transformers(new_stack, dense):
    request = chat(ImagePart(png(6, 800, 500), max_pixels=500_000))  # 1,600 patches
    check_batched(new_stack(dense), [(request, Qwen3Oracle(dense).expect(request))])


def test_deepstack_and_positions_survive_preemption(new_stack, dense):
    oracle = Qwen3Oracle(dense)
    requests = [chat(frames(3, fps=2, first=3 * n), max_tokens=48) for n in range(2)]
    # Both prompts fit in 11 blocks, with 5 each, but the first answer then needs 3 more.
    stack = new_stack(dense, max_model_len=176, kv_cache_memory_bytes=176 * 1024)
    check_batched(stack, [(request, oracle.expect(request)) for request in requests])
    assert stack.engine.stats.preemptions > 0


@pytest.mark.parametrize(
    "mistake",
    [
        {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}},
        {"text_config": {"rope_scaling": {"mrope_section": [3, 3, 2]}}},
    ],
    ids=["deepstack level", "rotary axes"],
)
def test_the_comparison_notices_a_mistake(new_stack, published, mistake):
    folder, expectations = published["dense"]
    request, expected = expectations["image"]
    answer = new_stack(folder, hf_overrides=mistake).answer(request)[0]
    with pytest.raises(AssertionError):
        expected.check_answer(answer)


@pytest.mark.parametrize(
    ("options", "first", "total"),
    [({}, 0, 29), ({"num_frames": 5}, 0, 29), ({"start_time": 1.5, "fps": 3}, 12, 17)],
    ids=["defaults", "num_frames", "a stretch keeps the file's time"],
)
def test_a_video_file_shows_the_references_frames_and_times(stack, dense, options, first, total):
    images, oracle = [image(n, 96, 64) for n in range(29)], Qwen3Oracle(dense)
    sampling = {name: value for name, value in options.items() if name != "start_time"}
    oracle.frame_indices = [first + index for index in reference_frames(total, 8, **sampling)]
    listed = VideoPart([encoded(images[index]) for index in oracle.frame_indices], fps=8)
    answer = stack.answer(chat(VideoPart(video(images, rate=8), **options)))[0]
    oracle.expect(chat(listed)).check_answer(answer)


def test_the_same_frames_at_another_rate_get_their_own_answer(stack):
    stack.ask(frames(8, fps=1))
    assert_twins(stack.ask(frames(8, fps=2)), stack.ask(frames(8, fps=2), salt="cold"))


def test_a_pdfs_pages_are_images(stack):
    colours = [image(n, 1, 1).resize((128, 96)) for n in range(2)]
    pages = stack.ask(PdfPart(pdf(colours), dpi=72)).summary.prompt_token_ids
    assert pages == stack.ask(*map(encoded, colours)).summary.prompt_token_ids


def test_boxes_are_in_the_callers_pixels(stack):
    (report,) = stack.ask(ImagePart(png(1, 400, 300), max_pixels=12 * 32 * 32)).summary.media
    assert (report.processed_size, report.tokens) == ((128, 96), 12)
    boxes = find_boxes('[{"bbox_2d": [250, 0, 1000, 500], "label": "it"}]', report)
    assert boxes == [(100, 0, 400, 150, "it")]


def test_a_long_video_shrinks_until_it_fits_with_its_timestamps(stack):
    clip = VideoPart(video([image(n, 160, 160) for n in range(200)], rate=1))
    answer = stack.ask(clip, options={"size": {"longest_edge": 10**9}}, max_tokens=1)
    assert 500 < len(answer.summary.prompt_token_ids) < 1024
    assert answer.summary.media[0].frame_times[-1] == 199


@pytest.fixture(scope="module")
def release():
    return family_of(shared("models/published/Qwen3-VL-4B-Instruct"))


def frame_size(family, count, size, options=None, **context):
    context = PlanContext(family.merge_options({}, options or {}), **context)
    timing = VideoTiming(range(count), count, 2)
    return family.plan_video(Size(*size), timing, context).processed_size


def test_frames_and_their_size_equal_the_references(release):
    rng = random.Random(0)
    for _ in range(500):
        total, rate = int(10 ** rng.uniform(0.4, 5)), rng.choice([1, 12.5, 24, 30000 / 1001, 60])
        fps, size = rng.choice([0.5, 2, 5]), [int(10 ** rng.uniform(1.3, 3.5)) for _ in "wh"]
        picked = release.pick_frames(total, rate, VideoSampling(fps, 768))
        assert picked == reference_frames(total, rate, fps=fps)
        expected = reference_size(len(picked), *size, 4096, 25165824)
        assert frame_size(release, len(picked), size) == expected


def test_pixel_bounds_are_for_one_frame_and_size_for_all(release):
    hd, small = (1920, 1080), 32 * 32 * 60
    assert frame_size(release, 10, hd, max_pixels=small) == (320, 160)
    assert frame_size(release, 10, hd, {"max_pixels": small}) == (320, 160)
    assert frame_size(release, 10, hd, {"size": {"longest_edge": 10 * small}}) == (320, 160)
    assert frame_size(release, 10, (64, 36), min_pixels=small) == (352, 192)
    assert frame_size(release, 768, hd, max_pixels=10**6) == frame_size(release, 768, hd)


def altered(source, folder, file, changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(merged(Checkpoint(folder).read_json(file), changes)))
    return Qwen3VL(Checkpoint(folder))


def test_a_checkpoints_own_video_settings_are_obeyed(dense, tmp_path):
    changes = {"fps": 1, "min_frames": 6, "cap_pixels_per_frame": True, "max_video_tokens": 4}
    family = altered(dense, tmp_path, "video_preprocessor_config.json", changes)
    counts = [len(family.pick_frames(total, 10, family.video_defaults())) for total in (20, 90)]
    assert counts == [6, 9]
    assert frame_size(family, 2, (160, 160)) == (64, 64)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("text_config", "attention_bias", True),
        ("text_config", "hidden_act", "gelu"),
        ("text_config", "use_sliding_window", True),
        ("text_config", "partial_rotary_factor", 0.5),
        ("text_config", "decoder_sparse_step", 2),
        ("text_config", "mlp_only_layers", [1]),
        ("text_config", "norm_topk_prob", False),
        ("text_config", "num_experts_per_tok", 6),
        ("rope_scaling", "rope_type", "longrope"),
        ("rope_scaling", "mrope_interleaved", False),
        ("rope_scaling", "mrope_section", [4, 4, 4]),
        ("vision_config", "hidden_act", "silu"),
        ("vision_config", "in_channels", 1),
        ("vision_config", "deepstack_visual_indexes", [1, 0, 3]),
        ("vision_config", "deepstack_visual_indexes", [0, 1, 4]),
        ("preprocessor", "patch_size", 14),
        ("video_preprocessor", "merge_size", 4),
        ("video_preprocessor", "image_mean", [0.4, 0.5, 0.5]),
        ("video_preprocessor", "do_sample_frames", False),
        ("video_preprocessor", "num_frames", 8),
    ],
)
def test_a_value_that_would_not_be_obeyed_is_named(published, tmp_path, part, name, value):
    file, changes = f"{part}_config.json", {name: value}
    if "preprocessor" not in part:
        file, changes = "config.json", {part: changes}
    if part == "rope_scaling":
        changes = {"text_config": changes}
    with pytest.raises(StartupError, match=value if value == "longrope" else name):
        altered(published["moe"][0], tmp_path, file, changes)


@pytest.mark.parametrize("size", ["2B", "4B", "30B-A3B"])
def test_published_configs_consume_exactly_transformers_tensors(size):
    assert unread_tensors(shared(f"models/published/Qwen3-VL-{size}-Instruct")) == set()


def test_the_published_template_renders_as_in_transformers(new_stack, dense, tmp_path):
    folder, request = shutil.copytree(dense, tmp_path / "copy"), CASES["mixture"]
    template = shared("models/published/Qwen3-VL-4B-Instruct/chat_template.json")
    (folder / "chat_template.json").write_bytes(template.read_bytes())
    Qwen3Oracle(folder).expect(request).check_answer(new_stack(folder).answer(request)[0])


def test_real_weights_equal_transformers(new_stack, real_weights):
    folder = real_weights("Qwen/Qwen3-VL-2B-Instruct")
    photo = ImagePart(PHOTO.read_bytes(), max_pixels=100_000)
    request = chat(frames(4, fps=2), photo, "What is in the photo?", top_logprobs=20)
    expected = Qwen3Oracle(folder).expect(request)
    expected.check_answer(new_stack(folder).answer(request)[0], tolerance=2e-3)
