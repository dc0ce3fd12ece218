"""Compiles, for a GPU that is not here, every Triton kernel that a layer reaches.

usage: python -m support.compile_triton ARCH KIND...      (prints a line of JSON for each kernel)
A KIND is a format, that of gate and up + that of down, or `engine` for what vLLM's experts need.
The real launch code runs, so the kernels have the specializations that they have in serving.
"""

import json
import re
import sys
from subprocess import check_output
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id
from ep_plugin.experts import matrix
from ep_plugin.experts.backends import token_counts_for_every_kernel
from ep_plugin.formats import find, is_gguf
from ep_plugin.ops import codebooks, extension, screen, triton_fp8, triton_kernels, triton_screen
from ep_plugin.ops.device import Device
from ep_plugin.ops.packed import LAYOUTS
from support import nibbles

EXPERTS, HIDDEN, INNER, TOPK = 16, 2048, 1408, 2


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.seen = kernel, set()

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.report(self.kernel.warmup(*args, grid=grid, **kwargs))

    def report(self, compiled):
        if compiled.hash in self.seen:
            return
        self.seen.add(compiled.hash)
        text = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
        facts = dict(
            name=compiled.name,
            shared=compiled.metadata.shared,
            spills=spills(compiled),
            matrix=sorted(set(re.findall(r"\b(?:v_mfma|v_wmma|wgmma.mma|mma.sync)[\w.]*", text))),
            fp8_types=sorted(set(re.findall(r"\bf8E\w+", compiled.asm["ttir"]))),
            constants=[*map(float, re.findall(r"dense<(\S+)> : \S+xf32>", compiled.asm["ttir"]))],
        )
        print(json.dumps(facts), flush=True)


def spills(compiled):
    """Registers on AMD, and bytes of stack on NVIDIA."""
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"])[1])
    with NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def make(kind, rows, cols):
    if is_gguf(kind):
        data = torch.empty(EXPERTS, *LAYOUTS[kind].shape(rows, cols), dtype=torch.uint8)
        return ExpertMatrix.from_packed(data, kind, rows, cols)
    if kind in nibbles.NAMES:
        return nibbles.matrix_of(nibbles.random_tensors(kind, EXPERTS, rows, cols, None))
    if kind == "mxfp4":
        data, scales = (torch.empty(EXPERTS, rows, cols // n, dtype=torch.uint8) for n in (2, 32))
        return ExpertMatrix(data, kind, scales)
    if not kind.startswith("fp8"):
        return ExpertMatrix(torch.empty(EXPERTS, rows, cols, dtype=getattr(torch, kind)))
    data = torch.empty(EXPERTS, rows, cols, dtype=torch.float8_e4m3fn)
    format = find("fp8_block" if kind == "fp8" else kind)
    return ExpertMatrix(data, format, torch.empty(format.scales_shape(EXPERTS, rows, cols)))


def compile_screens():
    ids, names = torch.zeros(4, 6, dtype=torch.int32), torch.zeros(EXPERTS, dtype=torch.int32)
    routing = (ids.float(), ids[0], ids.float(), ids)
    for dtype in (torch.bfloat16, torch.float8_e4m3fnuz):
        rows = torch.empty(len(ids), HIDDEN, dtype=dtype)
        screen.launch(ids, names, rows, rows, routing)
        screen.launch(ids, names, rows, rows, (None,) * 4)


def main(arch, *kinds):
    if arch.startswith("gfx"):
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", int(arch[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton_kernels.grouped_matmul_kernel = CompileOnly(triton_kernels.grouped_matmul_kernel)
    triton_fp8.quantize_kernel = CompileOnly(triton_fp8.quantize_kernel)
    triton_screen.screen_kernel = CompileOnly(triton_screen.screen_kernel)
    extension._module = MagicMock(DEVICE_TYPE="cpu")
    matrix.describe = lambda device: Device(arch, arch)
    codebooks.on_device = lambda name, device: torch.empty(1, dtype=torch.int32)
    Device.has_int8_mma = False  # so that GGUF prefill is Triton's everywhere

    for kind in kinds:
        if kind == "engine":
            compile_screens()
            continue
        first, _, second = kind.partition("+")
        inner = 1536 if is_gguf(second or first) and find(second or first).unit[0] > 32 else INNER
        gate, down = make(first, inner, HIDDEN), make(second or first, HIDDEN, inner)
        limit = 10.0 if kind == "mxfp4" else None  # as in the models that have these formats
        for tokens in token_counts_for_every_kernel(TOPK, EXPERTS, 4096):
            x = torch.empty(tokens, HIDDEN, dtype=nibbles.dtype_of(first))
            ids = torch.zeros(tokens, TOPK, dtype=torch.int32)
            fused_moe(x, gate, gate, down, torch.empty(ids.shape), ids, swiglu_limit=limit)
        fused_moe(x, gate, gate, down, torch.empty(ids.shape), ids, swiglu_limit=10.0)
        mul_mat_id(gate, x, ids)


if __name__ == "__main__":
    main(*sys.argv[1:])
