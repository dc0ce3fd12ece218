"""Random GGUF tensors, and their values by the `gguf` package. Nothing here is the plugin's."""

import gguf
import numpy as np
import torch

NAMES = ("q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k")

# Where a block keeps its FP16 factors, and values for them that make the weights about 1.
_FACTORS = {
    "q4_0": (0, [1 / 4.6]),
    "q5_0": (0, [1 / 9.2]),
    "q8_0": (0, [1 / 74]),
    "q4_k": (0, [1 / 260, 7.5 / 260]),
    "q5_k": (0, [1 / 530, 15.5 / 530]),
    "q6_k": (208, [1 / 1370]),
}


def type_of(format):
    return gguf.GGMLQuantizationType[format.upper()]


def fitting(format, cols):
    """As llama-quantize does, falls back where a row is not whole blocks."""
    if cols % gguf.GGML_QUANT_SIZES[type_of(format)][0]:
        return "q8_0" if format == "q6_k" else "q5_0"
    return format


def random_bytes(format, experts, rows, cols, seed):
    """Every bit is random but for the FP16 factors, which vary by 4x and have either sign."""
    rng = np.random.default_rng(seed)
    block, block_bytes = gguf.GGML_QUANT_SIZES[type_of(format)]
    data = rng.integers(256, size=(experts, rows, cols // block, block_bytes), dtype=np.uint8)
    offset, factors = _FACTORS[format]
    shape = (*data.shape[:3], 1)
    spread = 2 ** rng.uniform(-1, 1, shape) * rng.choice([-1, 1], shape) * cols**-0.5
    halves = (spread * factors).astype(np.float16).view(np.uint8)
    data[..., offset : offset + halves.shape[-1]] = halves
    return torch.from_numpy(data).flatten(2)


def dequantize(data, format):
    return torch.from_numpy(gguf.dequantize(data.numpy(), type_of(format)))


def as_q8_1(x):
    """float64 x after Q8_1: groups of 32 with an FP32 scale, rounded half away from zero."""
    groups = x.cpu().float().unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    quotient = (groups / scale).nan_to_num().double()
    return (quotient.sign() * (quotient.abs() + 0.5).floor() * scale).flatten(-2)
