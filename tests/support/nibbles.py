"""Random INT4 and NVFP4 weights as checkpoints have them, and their values in float64."""

import torch

from ep_plugin import ExpertMatrix

# INT4's group (None is a whole row), whether it has zero points, and the type of its scales.
INT4 = {
    "int4": (32, False, torch.bfloat16),
    "int4_g32_zp": (32, True, torch.bfloat16),
    "int4_g64": (64, False, torch.bfloat16),
    "int4_g128_zp": (128, True, torch.bfloat16),
    "int4_g32_fp16": (32, False, torch.float16),
    "int4_g64_zp_fp16": (64, True, torch.float16),
    "int4_g128_zp_fp16": (128, True, torch.float16),
    "int4_row_fp16": (None, False, torch.float16),
}
NAMES = (*INT4, "nvfp4")
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def dtype_of(kind):
    """Of the activations in such a model."""
    return INT4[kind][2] if kind in INT4 else torch.bfloat16


def random_tensors(kind, experts, rows, cols, rng):
    """As ExpertMatrix names them. Scales are up to 4x apart, and GPTQ's may be negative."""

    def draw(low, high, width):
        return torch.randint(low, high, (experts, rows, width), generator=rng, dtype=torch.uint8)

    data = draw(0, 256, cols // 2)
    if kind == "nvfp4":
        scales = draw(0x60, 0x70, cols // 16).view(torch.float8_e4m3fn)
        factors = 4 ** torch.rand(experts, generator=rng) / 450 / cols**0.5
        return dict(data=data, scales=scales, global_scales=factors)
    group, has_zero_points, dtype = INT4[kind]
    groups = cols // (group or cols)
    scales = 4 ** torch.rand(experts, rows, groups, generator=rng) / 12 / cols**0.5
    tensors = dict(data=data, scales=(scales * (1 - 2.0 * draw(0, 2, groups))).to(dtype))
    return tensors | ({"zero_points": draw(0, 17, groups)} if has_zero_points else {})


def decode(data, scales, zero_points=None, global_scales=None):
    codes = torch.stack([data % 16, data // 16], -1).flatten(2)
    group = codes.shape[2] // scales.shape[2]
    scales = scales.float().double().repeat_interleave(group, 2)
    if global_scales is not None:
        values = scales.new_tensor([*E2M1, *(-value for value in E2M1)])
        return values[codes.int()] * scales * global_scales.double()[:, None, None]
    zeros = 8 if zero_points is None else zero_points.repeat_interleave(group, 2)
    return (codes.double() - zeros) * scales


def matrix_of(tensors, device="cpu"):
    format = "nvfp4" if "global_scales" in tensors else "int4"
    matrix = ExpertMatrix(format=format, **{name: t.to(device) for name, t in tensors.items()})
    matrix.checkpoint = tensors
    return matrix
