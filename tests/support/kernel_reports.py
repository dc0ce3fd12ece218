"""What Triton's compiler says of a kernel, and what is wrong with that."""

import re
from collections.abc import Iterator
from math import prod
from subprocess import check_output
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch
from msgspec.structs import astuple

from ep_plugin.abi import GGUF_FORMATS
from ep_plugin.formats import WeightFormat, is_gguf
from ep_plugin.ops.records import RECORDS
from ep_plugin.tuning.settings import Tile

KIB = 1024
SIMDS = 4  # that share a block's LDS: a compute unit of CDNA, or a work-group processor of RDNA
LEAST_WAVES = 2  # on a SIMD, so that one can multiply while another waits
_WIDTHS = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8}


class Target(NamedTuple):
    block_bytes: int  # of LDS or shared memory
    lanes: int = 32  # of a wave
    unit_bytes: int = 0  # of LDS, for all blocks on those SIMDs
    # The native matrix instruction for operands of each type. {} stands for the type.
    halves: str = r"mma\S*\.{}\b"
    fp8: str = r"mma\S*\.e4m3\b"
    scratch: int = 0  # the bytes that a lane may have


_RDNA = Target(64 * KIB, 32, 128 * KIB, "v_wmma_f32_16x16x16_{}", "v_wmma_f32_16x16x16_fp8_fp8")
AMD = {
    "gfx942": Target(
        64 * KIB, 64, 64 * KIB, "v_mfma_f32_16x16x16_{}", "v_mfma_f32_16x16x32_fp8_fp8"
    ),
    "gfx950": Target(160 * KIB, 64, 160 * KIB, "v_mfma_f32_16x16x32_{}", r"_f32_16x16x128_f8f6f4"),
    "gfx1100": _RDNA,
    "gfx1151": _RDNA,
    "gfx1201": _RDNA,
}
# A few words on NVIDIA's stack are allowed, as they are in a trial at load.
TARGETS = AMD | {f"sm_{sm}": Target(99 * KIB, scratch=64) for sm in (80, 86, 89, 120)}
TARGETS["sm_90"] = Target(227 * KIB, scratch=64)
TARGETS["sm_100"] = TARGETS["sm_90"]._replace(halves="mma", fp8="mma")  # which vary with the tile

# A number after int4 is the size of its records, which stands for a group and any zero points.
INT4 = [f"int4/{size}" for size in RECORDS["int4"].sizes]
KINDS = (
    *("engine", "bfloat16", "float16", "fp8_block", "fp8_channel", "mxfp4", "mxfp4_fp8", "nvfp4"),
    *INT4, *(f"{kind}@float16" for kind in (*INT4, "fp8_block", "fp8_channel")),
    *GGUF_FORMATS, "q4_k+bfloat16", "bfloat16+q8_0", "q4_k+q6_k+q8_0",
    # These have the general tile.
    *("float32", "fp8_block+bfloat16", "mxfp4@float16", "nvfp4@float16", "q4_k+float32+float32"),
)  # fmt: skip


class Product(NamedTuple):
    """What a launch of the matmul multiplies."""

    tile: Tile
    matrices: int  # two for gate and up
    format: WeightFormat
    dtype: torch.dtype  # of the activations
    is_fast: bool  # as the general tile does not try to be
    cols: int

    @property
    def labels(self) -> tuple[str, str]:
        return "gate_up" if self.matrices == 2 else "down", "x".join(map(str, astuple(self.tile)))


class Report(NamedTuple):
    name: str
    shared: int  # bytes
    scratch: int  # bytes for each lane, which is where spills go
    instructions: tuple[str, ...]  # those that multiply matrices or widen FP4
    fp8_types: frozenset[str]
    # The rest is known only for AMD.
    spills: int = 0  # registers. On CDNA some go to the accumulators' half, and need no scratch
    registers: int = 0
    waves: int = 0  # that a SIMD holds
    loads: tuple[int, ...] = ()  # the bytes of each of a lane's wide ones in a turn of the loop
    products: int = 0  # that a wave's matrix instructions take in that turn


def read(kernel: Any) -> Report:
    """Of a triton.compiler.CompiledKernel."""
    name, shared, warps = kernel.name, kernel.metadata.shared, kernel.metadata.num_warps
    text = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    wanted = r"\b(?:v_mfma|v_wmma|v_cvt_scalef32|wgmma\.mma|tcgen05\.mma|mma\.sync)[\w.:]*"
    scaled_fp4 = ["fp4"] * bool(re.search(r"v_mfma_scale.* (cbsz|blgp):4", text))
    instructions = (*sorted(set(re.findall(wanted, text))), *scaled_fp4)
    fp8_types = frozenset(re.findall(r"\bf8E\w+", kernel.asm["ttir"]))
    if "amdgcn" not in kernel.asm:
        return Report(name, shared, _stack_bytes(kernel.asm["cubin"]), instructions, fp8_types)

    def figure(label: str) -> int:
        return int(re.findall(rf"{label}: +(\d+)", text)[0])

    by_lds = AMD[kernel.metadata.target.arch].unit_bytes // max(shared, 1)
    blocks = min(figure("; Occupancy") * SIMDS // warps, by_lds)
    loop = _loop(text)
    loads = re.findall(rf"\t(?:buffer|global)_load_(?:lds_)?({'|'.join(_WIDTHS)})\b", loop)
    shapes = re.findall(r"\tv_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)", loop)
    return Report(
        name, shared, figure(r"\.private_segment_fixed_size"), instructions, fp8_types,
        figure(r"\.vgpr_spill_count"), figure(r"\.vgpr_count"), blocks * warps // SIMDS,
        tuple(_WIDTHS[load] for load in loads), sum(prod(map(int, shape)) for shape in shapes),
    )  # fmt: skip


def flaws(arch: str, report: Report, product: Product | None) -> Iterator[str]:
    target = TARGETS[arch]
    if report.scratch > target.scratch or report.spills:
        yield f"spills {report.spills} registers and has {report.scratch} bytes of scratch"
    if report.shared > target.block_bytes:
        yield f"needs more than {target.block_bytes} bytes of LDS"
    # Triton quietly converts the other encoding in software.
    if report.fp8_types - {"f8E4M3FNUZ" if arch == "gfx942" else "f8E4M3FN"}:
        yield "has an FP8 type that is not the GPU's"
    if product is None or not product.is_fast:
        return
    tile, matrices, format, dtype, _, cols = product
    is_scaled = arch == "gfx950" and format.name == "mxfp4"
    in_fp8 = format.activations == "fp8" or (is_scaled and format.allows_fp8 and tile.pairs > 16)
    wanted = [
        target.fp8 if in_fp8 else target.halves.format("f16" if dtype == torch.half else "bf16")
    ]
    if is_scaled:
        wanted.append("^fp4" if in_fp8 else "v_cvt_scalef32_pk_bf16_fp4")
    for pattern in wanted:
        if not any(re.search(pattern, name) for name in report.instructions):
            yield f"has no {pattern}"
    if arch not in AMD:
        return
    if report.waves < LEAST_WAVES:
        yield f"has under {LEAST_WAVES} waves on a SIMD"
    # GGUF's bits lie in several planes, some of them narrow. Triton cannot see that rows of FP4
    # are aligned unless they have a multiple of 128 columns, as all slices of R1 and V4 do.
    if not is_gguf(format.name) and not (format.name.endswith("fp4") and cols % 128):
        item = format.torch_dtypes[0].itemsize if format.quantized else dtype.itemsize
        weights = matrices * tile.features * format.width(tile.depth) * item
        inputs = tile.pairs * tile.depth * (1 if in_fp8 else dtype.itemsize)
        # Sixteen bytes of 4-bit codes, once widened, do not fit beside a large tile on RDNA.
        width = 8 if target is _RDNA and format.unit != (1, 1) and tile.pairs > 16 else 16
        lanes = tile.warps * target.lanes
        loaded = sum(size for size in report.loads if size >= width) * lanes
        of_step = matrices * max(tile.pairs * tile.features // tile.warps, 16 * 16) * tile.depth
        steps = max(1, report.products // of_step)  # as LLVM unrolls some loops
        if loaded < steps * (weights + inputs * (inputs >= lanes * width)):
            yield f"does not load its weights {width} bytes at a time"


def _loop(text: str) -> str:
    """The blocks that LLVM marks as the innermost loop's, or all if there is none."""
    depth = max(re.findall(r"Depth=\d", text), default="")
    return "".join(block for block in re.split(r"\n(?=\.LBB|; %bb)", text) if depth in block)


def _stack_bytes(cubin: bytes) -> int:
    import triton

    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.findall(rb"STACK:(\d+)", usage)[0])
