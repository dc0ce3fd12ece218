"""The arithmetic in plain torch: what the GPU kernels must compute, and the CPU path.

Products accumulate in FP32. Values are rounded to the activations' type after SwiGLU, after the
router weight, and after the sum over slots. GGUF weights meet exact activations here; each GPU
route approximates that product in its own way.
"""

from math import frexp
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_plugin.abi import FP8_BLOCK, FP8_MIN_AMAX, MXFP4_BLOCK

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)  # OCP's, and gfx942's
FP4 = torch.uint8  # two e2m1 codes, the low one first. Torch's own type for them has few ops.


class Matrix(Protocol):
    """What the arithmetic needs of an ExpertMatrix."""

    num_experts: int
    rows: int

    def dequantize(self, expert: int) -> Tensor: ...

    def round_activations(self, x: Tensor) -> Tensor: ...


def quantize_fp8(x: Tensor, encoding: torch.dtype) -> tuple[Tensor, Tensor]:
    """x [rows, cols] as e4m3fn or e4m3fnuz codes, and an FP32 scale for each 128 columns."""
    cols = x.shape[1]
    groups = F.pad(x.float(), (0, -cols % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = groups.abs().amax(-1).clamp(min=FP8_MIN_AMAX) * (1 / torch.finfo(encoding).max)
    codes = (groups / scales[..., None]).flatten(1)[:, :cols]
    return codes.to(encoding).contiguous(), scales


def dequantize_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.float() * scales.repeat_interleave(FP8_BLOCK, 1)[:, : codes.shape[1]]


def quantize_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [rows, cols] as MXFP4: codes, and an e8m0 scale for each 32 columns.

    The scale is the least that leaves every size under 7, which still rounds to the largest code,
    6. It stops where that code would overflow x's type.
    """
    groups = x.float().unflatten(1, (-1, MXFP4_BLOCK))
    amax = groups.abs().amax(-1, keepdim=True)
    largest = 127 + frexp(torch.finfo(x.dtype).max)[1] - 3
    scales = (((amax.view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(1, largest)
    sizes = groups.abs() * ((254 - scales) << 23).view(torch.float32)
    # As a function of the size, the code is the lowest of three lines.
    codes = (2 * sizes).round().minimum(sizes.round() + 2).minimum((sizes / 2).round() + 4)
    codes = (codes.clamp(max=7) + 8 * groups.signbit()).where(amax.isfinite(), 0).flatten(1).to(FP4)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.where(amax.isfinite(), 255)[..., 0].byte()


def e2m1_values(codes: Tensor) -> Tensor:
    """The two of each byte, in FP32. The table is made on the device, so a graph can capture it."""
    every = torch.arange(16, device=codes.device, dtype=torch.float32)
    sizes = (every % 8 / 2).maximum(every % 8 - 2).maximum(every % 8 * 2 - 8)
    values = sizes.where(every < 8, -sizes)
    return values[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()]


def dequantize_fp4(codes: Tensor, scales: Tensor) -> Tensor:
    # 2^-127 is a subnormal, so it is not its exponent field alone.
    factors = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    factors = factors.masked_fill(scales == 255, torch.nan)
    return (e2m1_values(codes).view(*scales.shape, MXFP4_BLOCK) * factors[..., None]).flatten(1)


def quantize(x: Tensor, encoding: torch.dtype) -> tuple[Tensor, Tensor]:
    return quantize_fp4(x) if encoding == FP4 else quantize_fp8(x, encoding)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (dequantize_fp4 if codes.dtype == FP4 else dequantize_fp8)(codes, scales)


def round_to(x: Tensor, encoding: torch.dtype) -> Tensor:
    """x [rows, cols] as it is after quantization to FP4 or one of FP8_TYPES, in FP32."""
    return dequantize(*quantize(x, encoding))


def project(matrix: Matrix, expert: int, x: Tensor) -> Tensor:
    """x [n, cols] times one expert's matrix, as FP32 [n, rows]."""
    x, dtype = matrix.round_activations(x), _exact_matmul_type(x.device)
    with torch.autocast(x.device.type, enabled=False):
        return (x.to(dtype) @ matrix.dequantize(expert).to(dtype).T).float()


def _exact_matmul_type(device: torch.device) -> torch.dtype:
    """FP64 if the caller lets torch round FP32 factors to TF32 or BF16. That setting belongs to the
    whole process, so changing it for one call would change other threads' results."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def pairs_by_expert(
    ids: Tensor, expert_map: Tensor | None, num_local: int
) -> list[tuple[int, Tensor, Tensor]]:
    """(local expert, tokens, slots) for each expert with work. Masked ids appear nowhere."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids.masked_fill(~known, 0)], -1)
    experts = [expert for expert in ids.unique().tolist() if 0 <= expert < num_local]
    return [(expert, *(ids == expert).nonzero().unbind(1)) for expert in experts]


def mul_mat_id(matrix: Matrix, x: Tensor, ids: Tensor) -> Tensor:
    out = x.new_zeros((*ids.shape, matrix.rows), dtype=torch.float32)
    for expert, tokens, slots in pairs_by_expert(ids, None, matrix.num_experts):
        rows = x[tokens] if x.ndim == 2 else x[tokens, slots]
        out[tokens, slots] = project(matrix, expert, rows)
    return out


def fused_moe(
    x: Tensor,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    swiglu_limit: float | None = None,
) -> Tensor:
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for expert, tokens, slots in pairs_by_expert(topk_ids, expert_map, gate.num_experts):
        rows = x[tokens]
        inner = swiglu(project(gate, expert, rows), project(up, expert, rows), swiglu_limit)
        weighted = project(down, expert, inner.to(x.dtype)) * topk_weights[tokens, slots, None]
        out.index_add_(0, tokens, weighted.to(x.dtype).float())
    return out.to(x.dtype)
