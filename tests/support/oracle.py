"""Random experts, and the layer in float64, written slot by slot with no code of the plugin's."""

import torch

from ep_plugin import ExpertMatrix
from ep_plugin.formats.mxfp4 import WITH_FP8
from support import blocks, nibbles

# Relative L2 error of a row. FP8 is compared with exact activations, and has 3 mantissa bits.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2, "fp8": 0.08}
# So is GGUF: Q8_1 costs about 0.005 in one product and 0.013 in a layer.
TOLERANCE |= dict.fromkeys(("gguf", *blocks.NAMES), 0.03)
TOLERANCE |= {"mxfp4": TOLERANCE[torch.bfloat16], "mxfp4_fp8": TOLERANCE["fp8"]}
TOLERANCE["fp8_channel"] = TOLERANCE["fp8"]
TOLERANCE |= {kind: TOLERANCE[nibbles.dtype_of(kind)] for kind in nibbles.NAMES}
VLLM_FP8 = 0.12  # of vLLM's FP8 kernels on a GPU


def generator(seed):
    return torch.Generator().manual_seed(seed)


def random_matrix(experts, rows, cols, kind, seed, device="cpu"):
    """`kind` is a dtype, or a word of --format other than "bf16". Scales are up to 4x apart."""
    if kind in blocks.NAMES:
        format = blocks.fitting(kind, cols)
        data = blocks.random_bytes(format, experts, rows, cols, seed)
        matrix = ExpertMatrix(data.to(device), format)
        matrix.file_bytes = data
        return matrix
    rng = generator(seed)
    if kind in nibbles.NAMES:
        return nibbles.matrix_of(nibbles.random_tensors(kind, experts, rows, cols, rng), device)
    if kind in ("mxfp4", "mxfp4_fp8"):
        data = torch.randint(256, (experts, rows, cols // 2), generator=rng, dtype=torch.uint8)
        scales = torch.randint(3, (experts, rows, cols // 32), generator=rng, dtype=torch.uint8)
        scales += 124 - cols.bit_length() // 2
        return ExpertMatrix(
            data.to(device), kind if kind == "mxfp4" else WITH_FP8, scales.to(device)
        )
    data = torch.randn(experts, rows, cols, generator=rng)
    if kind not in ("fp8", "fp8_channel"):
        return ExpertMatrix((data / cols**0.5).to(device, kind))
    if kind == "fp8":
        format = "fp8_block"
        spread = 4 ** torch.rand(experts, -(-rows // 128), -(-cols // 128), generator=rng)
    else:  # further apart, a few rows would outweigh the rest, and rounding would not average out
        format, spread = kind, 1.5 + 1.5 * torch.rand(experts, rows, 1, generator=rng)
    data = (data * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    return ExpertMatrix(data.to(device), format, (spread / 128 / cols**0.5).to(device))


def random_experts(experts, hidden, inner, kind, device="cpu"):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [random_matrix(experts, *shape, kind, i, device) for i, shape in enumerate(shapes)]


def random_batch(tokens, hidden, experts, topk, dtype, seed=0, device="cpu"):
    rng = generator(1000 + seed)
    x = torch.randn(tokens, hidden, generator=rng).to(dtype)
    weights = 0.1 + torch.rand(tokens, topk, generator=rng)
    ids = torch.randint(experts, (tokens, topk), generator=rng, dtype=torch.int32)
    return x.to(device), weights.to(device), ids.to(device)


def fp8_parts(x, encoding):
    """The codes and scales of x, group by group, with torch's own conversion."""
    groups = x.cpu().float().split(128, dim=1)
    most = torch.tensor(torch.finfo(encoding).max)
    scales = [g.abs().amax(1, keepdim=True).clamp(min=1e-10) * (1 / most) for g in groups]
    codes = torch.cat([group / scale for group, scale in zip(groups, scales, strict=True)], dim=1)
    return codes.to(encoding), torch.cat(scales, dim=1)


def fp4_parts(x):
    """MXFP4's codes and scales of a finite x, by a search among all of each in float64."""
    groups = x.cpu().double().unflatten(1, (-1, 32))
    powers = 2.0 ** torch.arange(-126, 128, dtype=torch.float64)
    powers = powers[6 * powers <= torch.finfo(x.dtype).max]
    too_small = (7 * powers[:-1] <= groups.abs().amax(-1, keepdim=True)).sum(-1)
    sizes = (groups.abs() / powers[too_small, None]).flatten(1)
    codes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # argmin gives a tie to the first
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes]
    codes = codes[(sizes[..., None] - values).abs().argmin(-1)] + 8 * x.cpu().signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), (too_small + 1).byte()


def wire_parts(x, encoding):
    return fp4_parts(x) if encoding == torch.uint8 else fp8_parts(x, encoding)


def through_wire(x, encoding):
    if encoding == torch.uint8:
        return decode_mxfp4(*fp4_parts(x)).to(x.device, x.dtype)
    return through_fp8(x, encoding)


def through_fp8(x, encoding):
    codes, scales = fp8_parts(x, encoding)
    return (codes.float() * scales[:, torch.arange(x.shape[1]) // 128]).to(x.device, x.dtype)


def decode_mxfp4(data, scales):
    """From the fields that the OCP's MX specification gives a code and a scale."""
    cols = torch.arange(2 * data.shape[-1])
    codes = data.cpu().long()[..., cols // 2] // 16 ** (cols % 2) % 16
    sign, exponent, half = 1 - 2 * (codes // 8), codes // 2 % 4, (codes % 2).double() / 2
    values = sign * torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1))
    powers = scales.cpu().double()[..., cols // 32]
    return torch.where(powers == 255, torch.nan, values * 2.0 ** (powers - 127))


def dense(matrix):
    if matrix.format in ("int4", "nvfp4"):
        return nibbles.decode(**matrix.checkpoint)
    if matrix.format == "mxfp4":
        return decode_mxfp4(matrix.data, matrix.scales)
    if matrix.format in blocks.NAMES:
        return blocks.dequantize(matrix.file_bytes, matrix.format).double()
    data = matrix.data.cpu().float().double()
    if matrix.scales is None:
        return data
    if matrix.format == "fp8_channel":
        return data * matrix.scales.cpu().double()
    rows, cols = torch.arange(matrix.rows) // 128, torch.arange(matrix.cols) // 128
    return data * matrix.scales.cpu().double()[:, rows][:, :, cols]


def moe(x, gate, up, down, weights, ids, expert_map=None, limit=None):
    gate, up, down = dense(gate), dense(up), dense(down)
    places = range(len(gate)) if expert_map is None else expert_map.tolist()
    x, weights = x.cpu().double(), weights.tolist()
    out = torch.zeros_like(x)
    for token, row in enumerate(ids.tolist()):
        for slot, expert in enumerate(row):
            if 0 <= expert < len(places) and 0 <= places[expert] < len(gate):
                g, u = gate[places[expert]] @ x[token], up[places[expert]] @ x[token]
                if limit is not None:
                    g, u = g.clamp(max=limit), u.clamp(min=-limit, max=limit)
                out[token] += weights[token][slot] * (down[places[expert]] @ (g.sigmoid() * g * u))
    return out


def assert_rows_close(got, wanted, kind):
    """Row by row, so that one wrong token shows; a row that should be zero must be exactly zero."""
    assert got.shape == wanted.shape
    error = (got.cpu().double() - wanted).norm(dim=-1)
    allowed = TOLERANCE[kind] * wanted.norm(dim=-1)
    wrong = (~(error <= allowed)).nonzero().tolist()
    first = tuple(wrong[0]) if wrong else None
    assert not wrong, f"row {first} is off by {error[first]:.3g}; {allowed[first]:.3g} is allowed"
