"""Each build of the native kernels against the torch oracle, on sizes that fit no vector."""

import time

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.Image import Resampling

from chiasm_engine.config.shapes import Heads, Routing, Size
from chiasm_engine.kernels.interface import Rotation
from chiasm_engine.kernels.matrix import Activation
from chiasm_engine.kernels.native import build
from chiasm_engine.kernels.native.library import ThreadPool, best_library, open_library
from chiasm_engine.kernels.native.ops import NativeKernels
from chiasm_engine.kernels.pauses import at_each_pause
from chiasm_engine.kernels.quantised import from_fp8, to_fp8
from chiasm_engine.kernels.reference import ReferenceKernels
from chiasm_engine.models import resize
from tests.support import kernel_cases as cases
from tests.support.kernel_cases import Latent, Plain, attend_in_steps, random_weight
from tests.support.thread_pools import claim_share

oracle = ReferenceKernels()


@pytest.fixture(scope="module", params=[4, 8, 16], ids="{}-lanes".format)
def library(request, native_library, tmp_path_factory):
    lanes = request.param
    if lanes <= native_library.chiasm_widest_lanes():
        return open_library(build.library_path(lanes))
    # The same source and layout, lowered by the compiler to instructions that this processor has.
    output = tmp_path_factory.mktemp("kernels") / "emulated.so"
    return open_library(build.compile_library(output, [f"-DLANES={lanes}", "-O1"]))


@pytest.fixture
def native(library):
    torch.manual_seed(0)
    return NativeKernels(library, threads=3)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("held_to", "most"), [("", 16), ("avx2", 8), ("default", 4)])
def test_the_widest_build_that_is_allowed_is_chosen(native_library, monkeypatch, held_to, most):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", held_to)
    chosen = best_library.__wrapped__().chiasm_lanes()
    assert chosen == min(native_library.chiasm_widest_lanes(), most)


def test_a_build_that_lacks_a_kernel_counts_as_missing(monkeypatch):
    monkeypatch.setattr("chiasm_engine.kernels.native.library.library_path", lambda _: "libm.so.6")
    assert best_library.__wrapped__() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", Activation, ids=str)
def test_linear(native, dtype, activation):
    sizes = [(1, 1, 1), (1, 67, 130), (2, 64, 64), (5, 33, 7), (13, 96, 200), (55, 2100, 70)]
    for case, (rows, inputs, outputs) in enumerate(sizes):
        stacked = outputs * (2 if activation.is_gated else 1)
        weight = (torch.randn(stacked, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(stacked).to(dtype) if case % 2 else None
        residual = torch.randn(rows, outputs) if case % 3 else None
        x = torch.randn(rows, inputs)
        assert_close(
            *(k.linear(x, k.pack(weight, bias, activation), residual) for k in (native, oracle))
        )


@pytest.mark.parametrize("activation", Activation, ids=str)
def test_activations_hold_at_the_extremes(native, activation):
    x = torch.tensor([-1e4, -90, -30, -5, -1e-8, 0, 1e-8, 5, 30, 90, 1e4])[:, None]
    weight = torch.ones(2, 1)
    assert_close(*(k.linear(x, k.pack(weight, None, activation)) for k in (native, oracle)))


def test_every_finite_half_precision_weight_widens_exactly(native):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    out = native.linear(torch.ones(1, 1), native.pack(weight, None, Activation.IDENTITY))
    assert torch.equal(out[0], weight[:, 0].float())


@pytest.mark.parametrize("activation", [Activation.GELU_TANH, Activation.SWIGLU], ids=str)
def test_quantised_linear(native, activation):
    sizes = [(1, 2, 1, 2), (1, 384, 130, 128), (2, 66, 64, 22), (5, 512, 7, 512), (420, 96, 33, 32)]
    for rows, inputs, outputs, group_size in sizes:
        stacked = outputs * (2 if activation.is_gated else 1)
        bias, residual = torch.randn(stacked), torch.randn(rows, outputs)
        for kind, width in [
            ("fp8", inputs + 1),
            (f"fp8 {group_size}", inputs),
            (group_size, inputs),
        ]:
            weight, x = random_weight(kind, stacked, width), torch.randn(rows, width)
            assert_close(
                *(k.linear(x, k.pack(weight, bias, activation), residual) for k in (native, oracle))
            )


@pytest.mark.parametrize(("kind", "bits"), [("fp8", 8.125), ("fp8 128", 8.25), (128, 4.15625)])
def test_quantised_weights_stay_small(native, kind, bits):
    matrix = native.pack(random_weight(kind, 128, 256), None, Activation.IDENTITY)
    assert 8 * sum(part.nbytes for part in matrix.parts) == bits * 128 * 256


def with_outliers(outputs, inputs, share):
    """Some weights are any finite number at all."""
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    odd = torch.randint(-(2**15), 2**15, weight.shape).short().view(torch.bfloat16)
    return torch.where((torch.rand(weight.shape) < share) & (odd.abs() < 1e30), odd, weight)


@pytest.mark.parametrize("activation", [Activation.IDENTITY, Activation.SWIGLU], ids=str)
def test_compact_weights_are_smaller_and_change_no_bit(native, library, activation):
    compact = NativeKernels(library, threads=3, compact_weights=True)
    bits = 16 if library.chiasm_lanes() == 4 else 12.2
    for outputs, inputs in [(130, 1000), (2112, 640), (64, 17000)]:
        weight, bias = with_outliers(outputs, inputs, 0.0005), torch.randn(outputs)
        small, plain = (k.pack(weight, bias, activation) for k in (compact, native))
        assert 8 * sum(part.nbytes for part in small.parts) <= bits * plain.weight.numel()
        for rows in (1, 2, 3, 8, 9, 17, 100):
            x = torch.randn(rows, inputs)
            assert torch.equal(compact.linear(x, small), native.linear(x, plain))
        if activation is Activation.IDENTITY:
            assert torch.equal(compact.weight_rows(small, torch.arange(outputs).int()), weight)


@pytest.mark.parametrize(("inputs", "share"), [(640, 0.2), (641, 0)])
def test_weights_that_do_not_suit_the_compact_format_stay_as_they_are(library, inputs, share):
    kernels, weight = (
        NativeKernels(library, 2, compact_weights=True),
        with_outliers(70, inputs, share),
    )
    matrix = kernels.pack(weight, None, Activation.IDENTITY)
    assert matrix.weight.dtype == torch.bfloat16
    assert torch.equal(kernels.weight_rows(matrix, torch.arange(70)), weight)


def test_every_fp8_weight_widens_exactly(native):
    weight = cases.every_fp8_weight()
    out = native.linear(torch.ones(1, 1), native.pack(weight, None, Activation.IDENTITY))
    assert torch.equal(out, weight.float().T)


def test_the_fp8_cache_rounds_to_nearest_even_and_saturates(library):
    kernels, values = NativeKernels(library, threads=1, fp8_cache=True), cases.fp8_edge_values()
    assert torch.equal(cases.read_back_from_cache(kernels, values), from_fp8(to_fp8(values)))


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8 100", 100])
def test_a_row_is_the_same_to_the_bit_in_any_batch(native, library, kind):
    matrix = native.pack(random_weight(kind, 140, 300), torch.randn(140), Activation.SWIGLU)
    x = torch.randn(200, 300)
    together = native.linear(x, matrix)
    one_thread = NativeKernels(library, threads=1)
    for rows in range(1, 9):
        assert torch.equal(one_thread.linear(x[:rows], matrix), together[:rows])


def test_tensors_that_a_kernel_would_misread_are_refused(native):
    matrix = native.pack(torch.randn(8, 8), None, Activation.IDENTITY)
    for x in (torch.randn(8, 8).T, torch.randn(8, 8).double(), torch.randn(8, 9)):
        with pytest.raises(ValueError, match=r"contiguous|inputs"):
            native.linear(x, matrix)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (3, 64), (70, 577)])
def test_norms(native, rows, width):
    x, weight, bias = torch.randn(rows, width) + 3, torch.randn(width), torch.randn(width)
    assert_close(*(k.rms_norm(x, weight, 1e-5) for k in (native, oracle)))
    assert_close(*(k.layer_norm(x, weight, bias, 1e-5) for k in (native, oracle)))


@pytest.mark.parametrize(
    "attention",
    [
        *(Plain(9, 3, 64), Plain(7, 1, 128), Plain(2, 2, 10), Plain(50, 1, 8)),
        *(Latent(3, 12, 6), Latent(18, 64, 16)),
    ],
    ids=str,
)
def test_paged_attention_at_any_chunk_size(native, attention):
    sequences = [torch.randn(length, attention.width()) for length in (1, 16, 17, 290, 45)]
    whole = attend_in_steps(native, attention, sequences, 1000)
    assert_close(whole, attend_in_steps(oracle, attention, sequences, 100))
    for step_tokens in (1, 37):
        assert torch.equal(attend_in_steps(native, attention, sequences, step_tokens), whole)


@pytest.mark.parametrize("attention", [cases.Sliding(6, 2, 24), cases.Sliding(1, 1, 8)], ids=str)
def test_a_sliding_window_at_any_chunk_size(native, attention):
    sequences = [torch.randn(length, attention.width()) for length in (1, 17, 540)]
    whole = attend_in_steps(native, attention, sequences, 1000)
    assert_close(whole, attend_in_steps(oracle, attention, sequences, 100))
    assert torch.equal(attend_in_steps(native, attention, sequences, 35), whole)


@pytest.mark.parametrize(
    "attention", [Plain(7, 1, 128), Plain(2, 2, 10), Latent(3, 12, 6)], ids=str
)
def test_paged_attention_over_an_fp8_cache(library, attention):
    native = NativeKernels(library, threads=3, fp8_cache=True)
    sequences = [torch.randn(length, attention.width()) for length in (1, 17, 290)]
    whole = attend_in_steps(native, attention, sequences, 1000)
    assert_close(whole, attend_in_steps(ReferenceKernels(fp8_cache=True), attention, sequences, 99))
    assert torch.equal(attend_in_steps(native, attention, sequences, 37), whole)


def test_towers_keep_their_precision_beside_an_fp8_cache(library):
    native, qkv = NativeKernels(library, threads=1, fp8_cache=True), torch.randn(9, 24)
    segments = native.segments([4, 3], 9)
    assert_close(*(k.segment_attention(qkv, Heads(1, 1, 8), segments) for k in (native, oracle)))


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("heads", [Heads(3, 3, 64), Heads(2, 2, 72)], ids=str)
def test_segment_attention(native, heads, rotated):
    lengths = [5, 529, 1, 64]
    qkv = torch.randn(sum(lengths), 3 * heads.query * heads.dim)
    angles = torch.randn(len(qkv), heads.dim // 2)
    rotation = Rotation(angles.cos(), angles.sin()) if rotated else None
    assert_close(
        *(k.segment_attention(qkv.clone(), heads, lengths, rotation) for k in (native, oracle))
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("plain", torch.float32), *((k, torch.bfloat16) for k in ("plain", "fp8", "fp8 6", 6))],
    ids=str,
)
def test_groups_and_reading_rows_back(native, kind, dtype):
    weights = [random_weight(kind, 70, 18, dtype) for _ in range(3)]
    x, rows = torch.randn(9, 54), torch.randperm(70)
    assert_close(
        *(k.linear(x, k.pack_groups(weights, 3, Activation.IDENTITY)) for k in (native, oracle))
    )
    matrix = native.pack(weights[0], None, Activation.IDENTITY)
    assert torch.equal(native.weight_rows(matrix, rows).float(), weights[0].float()[rows])


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize(
    "routing", [Routing(3, False, False, 1.0), Routing(6, True, True, 2.0)], ids=str
)
def test_experts_and_that_only_the_chosen_are_read(native, routing, tokens):
    x, residual, logits = torch.randn(tokens, 37), torch.randn(tokens, 37), torch.randn(tokens, 11)
    logits[:, 4] = -50
    bias = 0.1 * torch.randn(11) if routing.sigmoid else None
    ups, downs = torch.randn(11, 2 * 19, 37).bfloat16() / 6, torch.randn(11, 37, 19).bfloat16() / 4
    ups[4] = downs[4] = torch.nan

    def mix(kernels):
        routes = kernels.route(logits, bias, routing)
        up = kernels.pack_groups(ups, 11, Activation.SWIGLU)
        down = kernels.pack_groups(downs, 11, Activation.IDENTITY)
        return routes, kernels.experts(x, routes, up, down, residual)

    assert_close(mix(native), mix(oracle))


def test_penalties(native):
    assert torch.equal(cases.penalised(native, 9, 1003), cases.penalised(oracle, 9, 1003))


def test_sampling_draws_the_oracles_tokens(native):
    logits, temperatures, keys = cases.sampling_case(300, 1003)
    tokens = native.sample(logits, temperatures, keys)
    assert tokens[:4].tolist() == [-1] * 4
    assert torch.equal(tokens, oracle.sample(logits, temperatures, keys))


def test_replay_reads_new_inputs_and_graphs_do_not_disturb_each_other(native):
    matrix, gain = native.pack(torch.randn(24, 24), None, Activation.GELU_TANH), torch.randn(24)
    inputs = torch.zeros(5, 24)

    def step(rows):
        hidden = inputs[:rows]
        for _ in range(4):
            hidden = native.linear(native.rms_norm(hidden, gain, 1e-5), matrix, hidden)
        return hidden

    graphs = {rows: native.capture(lambda rows=rows: step(rows)) for rows in (3, 4, 5)}
    for rows in (3, 5, 4, 3):
        inputs.normal_()
        assert torch.equal(graphs[rows](), step(rows))


def test_replay_keeps_torchs_own_operations_and_recording_runs_none(native):
    matrix = native.pack(torch.randn(24, 24), None, Activation.IDENTITY)
    inputs, calls = torch.zeros(5, 24), torch.zeros(1)

    def step():
        hidden = native.linear(inputs, matrix)
        best, places = hidden.topk(3)
        hidden = hidden * torch.sigmoid(hidden.gather(1, places[:, :1]) + best.sum(1, keepdim=True))
        calls.add_(1)
        return native.linear(hidden.T.tanh().T.contiguous().mul_(2), matrix) + (inputs > 0)

    graph = native.capture(step)
    assert calls == 0
    for _ in range(2):
        inputs.normal_()
        assert torch.equal(graph(), step())
    assert calls == 4
    with pytest.raises(RuntimeError, match="depends on values"):
        native.capture(lambda: inputs * inputs.sum().item())


def test_pools_split_the_cores_while_both_work_and_take_them_back(native_library, tmp_path):
    first, second = (ThreadPool(native_library, 4, tmp_path / "cores") for _ in range(2))
    assert claim_share(first) == 4
    assert min((claim_share(first), claim_share(second))[1] for _ in range(100)) == 2
    time.sleep(0.05)
    assert claim_share(second) == 4


def test_leases_from_before_a_reboot_do_not_count(native_library, tmp_path):
    board = np.zeros((128, 8), np.int64)  # a count of seats, and then each seat's lease
    board[0, 0], board[1:4, 0] = 3, time.monotonic_ns() + 3600 * 10**9
    board.tofile(tmp_path / "cores")
    assert claim_share(ThreadPool(native_library, 4, tmp_path / "cores")) == 4


def test_a_pool_gives_way_only_to_one_that_is_working(native_library, tmp_path, monkeypatch):
    first, second = (ThreadPool(native_library, 4, tmp_path / "cores") for _ in range(2))
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    claim_share(first)
    first.give_way(1)
    assert (pauses, claim_share(second)) == ([], 4)
    for _ in range(100):
        claim_share(second)
        first.give_way(2)
    assert set(pauses) == {2}


def test_attention_over_a_large_image_pauses_and_may_be_run_again_meanwhile(native_library):
    native, heads = NativeKernels(native_library, threads=2), Heads(2, 2, 16)
    lengths = [7, 4200, 600]
    qkv, pauses = torch.randn(sum(lengths), 96), []

    def attend_to_another():
        with at_each_pause(None):
            pauses.append(native.segment_attention(qkv[:7].clone(), heads, [7]))

    with at_each_pause(attend_to_another):
        mixed = native.segment_attention(qkv.clone(), heads, lengths)
    assert len(pauses) > 8
    assert torch.equal(mixed[:7], pauses[-1])
    torch.testing.assert_close(mixed, oracle.segment_attention(qkv, heads, lengths))


@pytest.mark.parametrize("resample", [Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS])
def test_resizing_gives_pillows_own_pixels(library, monkeypatch, resample):
    monkeypatch.setattr(resize, "best_library", lambda: library)
    random = np.random.default_rng(0)
    pairs = [
        ((301, 260), (308, 252)),
        ((270, 600), (126, 280)),  # a phone's screenshot, which is resized downwards first
        *(((140, 200), (100, height)) for height in (119, 120)),  # on each side of that rule
        *(((33, 257), size) for size in [(33, 32), (1000, 257), (33, 257)]),
        ((65535, 32), (32, 35)),
        *(((side, 40), (50, 50)) for side in (1, 31, 65536)),  # left to Pillow
        *random.integers(32, 300, (20, 2, 2)).tolist(),
    ]
    for case, ((width, height), size) in enumerate(pairs):
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        if case % 2:  # sharp edges overshoot at both ends
            pixels = (pixels > 127) * np.uint8(255)
        image = Image.fromarray(pixels)
        expected = np.asarray(image.resize(size, resample))
        for source in (image, pixels, np.asfortranarray(pixels)):
            assert np.array_equal(resize.resized_pixels(source, Size(*size), resample), expected)


def test_resizing_without_a_kernel_for_it_is_left_to_pillow(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    for resample in (Resampling.NEAREST, Resampling.BICUBIC):
        expected = np.asarray(Image.fromarray(pixels).resize((40, 70), resample))
        assert np.array_equal(resize.resized_pixels(pixels, Size(40, 70), resample), expected)
        monkeypatch.setattr(resize, "best_library", lambda: None)


@pytest.mark.parametrize(
    "source", [Image.new("L", (64, 64)), Image.new("RGBA", (64, 64)), np.zeros((64, 64, 3))]
)
def test_pixels_that_the_kernel_would_misread_are_refused(native_library, source):
    with pytest.raises(ValueError, match="only 8-bit RGB"):
        resize.resized_pixels(source, Size(40, 70), Resampling.BICUBIC)
