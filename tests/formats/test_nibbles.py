"""INT4 and NVFP4 keep the meaning that checkpoints give them."""

import pytest
import torch
from support import kernels, nibbles, oracle

from ep_plugin import ExpertMatrix, formats, fused_moe
from ep_plugin.experts.backends import tiled


@pytest.mark.parametrize(
    ("kind", "cols"),
    [*((kind, 384) for kind in nibbles.NAMES), ("int4_row_fp16", 160), ("nvfp4", 144)],
)
def test_dequantizes_as_float64_does(kind, cols):
    tensors = nibbles.random_tensors(kind, 2, 21, cols, oracle.generator(0))
    assert torch.equal(
        nibbles.matrix_of(tensors).dequantize(1), nibbles.decode(**tensors)[1].float()
    )


@pytest.mark.parametrize("group", [96, 192, 384])
def test_a_group_need_not_divide_a_step(group):
    tensors = nibbles.random_tensors("int4_g32_zp", 1, 8, 768, oracle.generator(0))
    tensors |= {name: tensors[name][..., : 768 // group] for name in ("scales", "zero_points")}
    assert torch.equal(
        nibbles.matrix_of(tensors).dequantize(0), nibbles.decode(**tensors)[0].float()
    )


@pytest.mark.parametrize("place", ["wave32", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("first", "last", "hidden", "tokens"),
    [
        ("nvfp4", "nvfp4", 160, 3),
        ("nvfp4", "int4_row_fp16", 160, 90),
        ("int4_g64_zp_fp16", "int4_g32_fp16", 192, 30),
        ("int4_g128_zp_fp16", "int4_g32_zp", 256, 3),
        ("int4_g64", "int4", 320, 30),
    ],
)
def test_the_portable_kernel_at_sizes_that_fill_no_tile(
    request, monkeypatch, place, first, last, hidden, tokens
):
    """The tiles are those of BF16, which Triton's interpreter cannot multiply itself."""
    device = kernels.use(request, monkeypatch, place, "triton")
    default_tiles = tiled.default_tiles
    monkeypatch.setattr(
        tiled, "default_tiles", lambda m, _, n: default_tiles(m[:1], torch.bfloat16, n)
    )
    dtype = nibbles.dtype_of(first) if place == "gpu" else torch.float32
    matrices = [oracle.random_matrix(2, 96, hidden, first, seed, device) for seed in (0, 1)]
    matrices.append(oracle.random_matrix(2, hidden, 96, last, 2, device))
    x, weights, ids = oracle.random_batch(tokens, hidden, 2, 1, dtype, 0, device)
    wanted = oracle.moe(x, *matrices, weights, ids)
    oracle.assert_rows_close(fused_moe(x, *matrices, weights, ids), wanted, dtype)


def test_packed_scales_are_cut_into_gate_and_up_in_place():
    tensors = nibbles.random_tensors("nvfp4", 3, 32, 256, oracle.generator(0))
    factors = torch.rand(3, 2, generator=oracle.generator(1))
    packed = formats.find("nvfp4").pack_scales(tensors["scales"], 256, global_scales=factors)
    data, scales = (tensors[name][:, 16:] for name in ("data", "scales"))
    up = ExpertMatrix(data, "nvfp4", packed[:, 2:])
    assert up.scales.data_ptr() == packed[:, 2:].data_ptr()
    wanted = nibbles.decode(data, scales, global_scales=factors[:, 1])
    assert torch.equal(up.dequantize(2), wanted[2].float())


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("int4", {"scales": None}, r"int4 scales must be bfloat16 or float16 \[2, 8, groups\]"),
        ("int4", {"scales": torch.ones(2, 8, 4)}, "not torch.float32"),
        ("int4", {"scales": torch.ones(2, 8, 8).half()}, "a multiple of 32 of the 128 columns"),
        ("int4", {"scales": torch.ones(2, 1, 1, 5).half()}, "not the packed scales of int4"),
        (
            "int4",
            {"zero_points": torch.ones(2, 8, 4)},
            r"zero_points must be torch.uint8 \[2, 8, 4",
        ),
        ("int4", {"global_scales": torch.ones(2)}, "int4 data has no global_scales"),
        ("nvfp4", {"global_scales": None}, r"needs global_scales, torch.float32 \[2\]"),
        ("nvfp4", {"scales": torch.ones(2, 8, 8)}, "float8_e4m3fn .* for each 16 columns"),
    ],
)
def test_bad_tensors_are_named(kind, change, message):
    tensors = nibbles.random_tensors(kind, 2, 8, 128, oracle.generator(0))
    with pytest.raises(ValueError, match=message):
        ExpertMatrix(format=kind, **tensors | change)
