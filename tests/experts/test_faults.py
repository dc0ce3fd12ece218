"""Kinds of fault that other MoE kernels have shipped, each with a case that would show it.

Hidden sizes are multiples of 256 and intermediate ones of 128, so that a GPU takes its fastest
kernels, except where an odd size is the subject.
"""

import pytest
import torch
from support import kernels, oracle
from support.oracle import assert_rows_close, random_batch, random_experts

from ep_plugin import ExpertMatrix, fused_moe
from ep_plugin.experts.backends import token_counts_for_every_kernel
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops import extension
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.ops.wire import quantize

gpu = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
KINDS = {"bf16": BF16, "fp16": FP16}
TILED = ("bf16", "fp8", "mxfp4")
HIDDEN, INNER = 512, 256
R1_HIDDEN, R1_INNER, R1_TOPK = 7168, 2048, 8


class Layer:
    """Random experts of one format, on one family of kernels."""

    def __init__(self, device, kind, dtype):
        self.device, self.kind, self.dtype = device, kind, dtype
        self.sizes = (HIDDEN, INNER) if device == "cuda" else (256, 128)

    def build(self, experts, *sizes):
        self.experts, self.sizes = experts, sizes or self.sizes
        self.matrices = random_experts(experts, *self.sizes, self.kind, self.device)
        return self

    def batch(self, tokens, topk=2, seed=0):
        hidden = self.sizes[0]
        return random_batch(tokens, hidden, self.experts, topk, self.dtype, seed, self.device)

    def __call__(self, x, weights, ids):
        return fused_moe(x, *self.matrices, weights, ids)

    def exact(self, x, weights, ids):
        return oracle.moe(x, *self.matrices, weights, ids)

    def check(self, got, *batch):
        assert_rows_close(got, self.exact(*batch), self.kind)


@pytest.fixture
def layer(request, monkeypatch):
    place, name, *family = request.param.split("-")
    device = kernels.use(request, monkeypatch, place, *family)
    interpreted = family == ["triton"] and place != "gpu"
    return Layer(device, KINDS.get(name, name), FP16 if interpreted else BF16)


def layers(*names):
    cases = [pytest.param(name, marks=[gpu] * name.startswith("gpu")) for name in names]
    return pytest.mark.parametrize("layer", cases, indirect=True)


GPU_TILED = [f"gpu-{name}" for name in TILED]
GPU_ALL = [*GPU_TILED, "gpu-q4_k"]
SIMULATED = ["wave64-fp16-triton", "wave64-q4_k-grouped", "wave32-q4_k-mma"]


def bits(tensor):
    return tensor.view(torch.int16)


@layers(*SIMULATED[1:], "wave64-q8_0-per_pair")
def test_the_order_of_blocks_changes_no_bit(layer):
    batch = layer.build(3).batch(21)
    results = []
    for seed in range(3):
        extension.load().seed(seed)
        results.append(bits(layer(*batch)))
    layer.check(results[0].view(layer.dtype), *batch)
    assert all(torch.equal(result, results[0]) for result in results)


@layers(*GPU_ALL)
def test_the_same_input_gives_the_same_bits(layer):
    """With long rows for a kernel to split, other calls between, and a stream that takes SMs."""
    layer.build(8, 2048, 512)
    side, square = torch.cuda.Stream(), torch.ones(2048, 2048, dtype=BF16, device="cuda")
    for tokens in (1, 2, 4, 9, 40, 300, 3000):
        batch, other = layer.batch(tokens, 6), layer.batch(tokens, 6, seed=1)
        first = layer(*batch)
        for run in range(30):
            if run % 2:
                layer(*other)
            if run % 3:
                with torch.cuda.stream(side):
                    square @ square
            assert torch.equal(bits(layer(*batch)), bits(first)), (tokens, run)
    torch.cuda.synchronize()
    layer.check(first[-2:], *(tensor[-2:] for tensor in batch))


@pytest.mark.parametrize("place", ["wave32", "wave64", pytest.param("gpu", marks=gpu)])
def test_a_gguf_token_has_the_same_bits_alone_and_in_a_decode_batch(place, request, monkeypatch):
    layer = Layer(kernels.use(request, monkeypatch, place, "grouped"), "q4_k", BF16).build(3)
    batch = layer.batch(16)
    among = layer(*batch)
    layer.check(among, *batch)
    kernels.use(request, monkeypatch, place, "per_pair")
    for row in (0, 7, 15):
        alone = layer(*(tensor[row : row + 1] for tensor in batch))
        assert torch.equal(bits(alone[0]), bits(among[row]))


@layers(*SIMULATED, *GPU_ALL)
def test_experts_with_rows_on_both_sides_of_each_tiles_edge(layer):
    """Masked tokens raise the batch's size, and with it the tiles, and leave the counts alone."""
    on_gpu = layer.device == "cuda"
    edges = (8, 16, 32, 64, 128, 256) if on_gpu else (8, 32)
    counts = torch.tensor([0, 1, *(edge + offset for edge in edges for offset in (-1, 0, 1))])
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    owners = owners[torch.randperm(len(owners), generator=oracle.generator(0))]
    x, weights, ids = layer.build(len(counts)).batch(4096 if on_gpu else len(owners), topk=1)
    ids[:] = -1
    ids[: len(owners), 0] = owners
    wanted = layer.exact(x, weights, ids)
    assert_rows_close(layer(x, weights, ids), wanted, layer.kind)
    if on_gpu:  # and each count alone, in a batch that it fills
        for expert in range(1, len(counts)):
            rows = (ids[:, 0] == expert).nonzero()[:, 0]
            got = layer(x[rows], weights[rows], ids[rows])
            assert_rows_close(got, wanted[rows.cpu()], layer.kind)


@layers(*GPU_ALL)
def test_batches_on_both_sides_of_each_switch_of_kernels(layer):
    """Each input is a tensor of its exact size, for the sanitizer."""
    batch = layer.build(16).batch(2049)
    wanted = layer.exact(*batch)
    switches = [*token_counts_for_every_kernel(2, 16, 2048), *(2**n for n in range(12))]
    sizes = {*range(1, 70), *(size + offset for size in switches for offset in (-1, 0, 1))}
    for tokens in sorted(sizes - {0}):
        got = layer(*(tensor[:tokens].clone() for tensor in batch))
        assert_rows_close(got, wanted[:tokens], layer.kind)


@layers(*GPU_ALL, "gpu-q4_k-grouped", "gpu-q4_k-per_pair", "gpu-q4_k-mma", "gpu-q4_k-triton")
def test_more_pairs_than_a_grids_second_dimension_holds(layer):
    """That is 65,535. All tokens but the first 64 are copies, so that every row has an answer."""
    batch = layer.build(16).batch(64, topk=8)
    wanted = layer.exact(*batch)
    for tokens in (8192, 8256):
        got = layer(*(tensor.repeat(tokens // 64, 1) for tensor in batch))
        assert_rows_close(got, wanted.repeat(tokens // 64, 1), layer.kind)


@layers("cpu-bf16", "cpu-fp8", "cpu-mxfp4", "wave64-q8_0-grouped", *GPU_TILED, "gpu-q8_0")
def test_a_hidden_size_of_2880(layer):
    """It ends in half an FP8 block, and so does the intermediate size."""
    on_gpu = layer.device == "cuda"
    layer.build(2, 2880, 320 if on_gpu else 64)
    for tokens in (1, 9, 130) if on_gpu else (3,):
        batch = layer.batch(tokens)
        layer.check(layer(*batch), *batch)


@layers("cpu-fp8", "cpu-mxfp4", *GPU_TILED)
def test_experts_swapped_in_place_after_capture_bring_their_scales(layer):
    """On the CPU, after a first call."""
    for matrix in layer.build(4).matrices[1:]:
        if layer.kind == "fp8":
            matrix.scales[0] *= 100
        elif layer.kind == "mxfp4":
            matrix.scales[0] += 7
    for tokens in (1, 9, 300) if layer.device == "cuda" else (9,):
        x, weights, ids = layer.batch(tokens)
        ids[0, 0], ids[0, 1] = 0, 2
        wanted = layer.exact(x, weights, ids)
        got = layer(x, weights, ids)
        if layer.device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = layer(x, weights, ids)

        order = torch.tensor([3, 1, 2, 0], device=layer.device)
        for matrix in layer.matrices:
            for tensor in (matrix.data, matrix.scales):
                if tensor is not None:
                    stored = tensor.view(torch.uint8)
                    stored.copy_(stored[order])
        ids.copy_(order[ids.long()])
        if layer.device == "cuda":
            graph.replay()
        else:
            got = layer(x, weights, ids)
        assert_rows_close(got, wanted, layer.kind)


def stacked(matrices, experts, places):
    """Experts that are zero but at `places`, with gate and up in one tensor, as vLLM holds them."""

    def stack(tensors):
        if tensors[0] is None:
            return [None] * len(tensors)
        joined = torch.cat([tensor.view(torch.uint8) for tensor in tensors], dim=1)
        whole = joined.new_zeros((experts, *joined.shape[1:]))
        whole[places] = joined
        return whole.view(tensors[0].dtype).chunk(len(tensors), dim=1)

    return [
        ExpertMatrix(data, group[0].format, scales)
        for group in (matrices[:2], matrices[2:])
        for data, scales in zip(
            stack([m.data for m in group]), stack([m.scales for m in group]), strict=True
        )
    ]


@layers(*GPU_TILED)
def test_a_layer_whose_last_expert_and_last_pairs_lie_past_32_bits(layer):
    """The last expert's down matrix starts past 2^31 values, and past 2^32 bytes."""
    layer.build(1, R1_HIDDEN, R1_INNER)
    experts = 2**32 // layer.matrices[2].data.nbytes + 2
    matrices = stacked(layer.matrices, experts, [experts - 1])
    x, weights, ids = layer.batch(5, R1_TOPK)
    wanted = layer.exact(x, weights, ids)
    for copies in (1, 7490):  # 37,450 tokens have more than 2^31 values in their pairs
        last = torch.full((5 * copies, R1_TOPK), experts - 1, dtype=torch.int32, device="cuda")
        got = fused_moe(x.repeat(copies, 1), *matrices, weights.repeat(copies, 1), last)
        for rows in (got[:5], got[-5:]):
            assert_rows_close(rows, wanted, layer.kind)


def peak_bytes(function):
    """What it allocated at most, and what it kept."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before


@layers(*GPU_TILED)
def test_58_layers_need_the_memory_of_one_and_keep_none(layer):
    layer.build(4)
    stack = [Experts(*stacked(layer.matrices, 4, [0, 1, 2, 3])) for _ in range(58)]
    x, weights, ids = layer.batch(2048)
    out = torch.empty_like(x)
    stack[0].compile(BF16, 2, len(x))
    stack[0].run(
        x, weights, ids, out, UNTIMED, None
    )  # as vLLM's profiling run, before the KV cache

    def steps(count):
        for tokens in (1, 3, 17, 300, len(x)):
            for experts in stack[:count]:
                experts.run(x[:tokens], weights[:tokens], ids[:tokens], out[:tokens], UNTIMED, None)

    (one, kept_by_one), (all_58, kept) = (peak_bytes(lambda n=n: steps(n)) for n in (1, 58))
    assert all_58 <= 1.5 * one  # the allocator may hand out a larger block than is asked for
    assert kept_by_one <= 0 and kept <= 0
    layer.check(out[-3:], x[-3:], weights[-3:], ids[-3:])


@layers("gpu-bf16", "gpu-fp8")
def test_r1s_scratch_at_16_ranks_of_8192_tokens_is_at_most_2_gb(layer, record_property):
    """One rank's 16 of 256 experts, which are copies of one. On each wire."""
    rows, local = 16 * 8192, torch.arange(16, device="cuda")
    layer.build(1, R1_HIDDEN, R1_INNER)
    expert_map = torch.full((256,), -1, dtype=torch.int32, device="cuda")
    expert_map[-16:] = local
    experts = Experts(*stacked(layer.matrices, 16, local), expert_map)
    with torch.device("cuda"):
        x, weights = torch.randn(rows, R1_HIDDEN, dtype=BF16), 0.1 + torch.rand(rows, R1_TOPK)
        ids = torch.randint(256, (rows, R1_TOPK), dtype=torch.int32)
    ids[-8192:] = 240 + ids[-8192:] % 16  # the last rank sends every slot here
    out, some = torch.empty_like(x), [*range(8), -8192, -1]
    wanted = layer.exact(x[some], weights[some], torch.where(ids[some] >= 240, 0, -1))

    peaks = {}
    for wire, (sent, scales) in {
        "BF16": (x, None),
        "FP8": quantize(x, torch.float8_e4m3fn),
    }.items():
        out.fill_(torch.nan)
        peaks[wire], _ = peak_bytes(
            lambda sent=sent, scales=scales: experts.run(sent, weights, ids, out, UNTIMED, scales)
        )
        assert_rows_close(out[some], wanted, "fp8" if wire == "FP8" else layer.kind)
    figures = ", ".join(f"{peak / 1e9:.2f} GB on the {wire} wire" for wire, peak in peaks.items())
    record_property("summary", f"R1's scratch, {experts.format}, 16 x 8,192 rows: {figures}")
    assert max(peaks.values()) <= 2e9, figures
