"""Random GGUF tensors, and their values by the `gguf` package. Nothing here is the plugin's."""

import gguf
import numpy as np
import torch

# Where a block keeps its FP16 factors, and values for them that make the weights about 1.
_FACTORS = {
    "q4_0": (0, [1 / 4.6]),
    "q5_0": (0, [1 / 9.2]),
    "q8_0": (0, [1 / 74]),
    "q4_k": (0, [1 / 260, 7.5 / 260]),
    "q5_k": (0, [1 / 530, 15.5 / 530]),
    "q6_k": (208, [1 / 1370]),
    "q4_1": (0, [1 / 4.6, -7.5 / 4.6]),
    "q5_1": (0, [1 / 9.2, -15.5 / 9.2]),
    "q2_k": (80, [1 / 14, 1.5 / 14]),
    "q3_k": (108, [1 / 43]),
    "iq1_s": (0, [1 / 7.4]),
    "iq1_m": (49, [1 / 7.4]),  # a nibble in every second byte
    "iq2_xxs": (0, [1 / 51]),
    "iq2_xs": (0, [1 / 51]),
    "iq2_s": (0, [1 / 51]),
    "iq3_xxs": (0, [1 / 150]),
    "iq3_s": (0, [1 / 150]),
    "iq4_nl": (0, [1 / 67]),
    "iq4_xs": (0, [1 / 1240]),
    "ggml_mxfp4": (0, [1 / 5.9]),  # only an exponent
}
NAMES = tuple(_FACTORS)


def type_of(format):
    return gguf.GGMLQuantizationType[format.removeprefix("ggml_").upper()]


def block_size(format):
    return gguf.GGML_QUANT_SIZES[type_of(format)][0]


def fitting(format, cols):
    """As llama-quantize does, falls back where a row is not whole blocks."""
    if cols % block_size(format):
        return {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.get(format, "iq4_nl")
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
    if format == "ggml_mxfp4":
        data[..., :1] = np.log2(abs(spread) * factors).round() + 128
    elif format == "iq1_m":
        nibbles = np.stack([halves << 4, halves & 0xF0], -1).reshape(*shape[:3], 4)
        data[..., offset::2] = data[..., offset::2] & 15 | nibbles
    else:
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
