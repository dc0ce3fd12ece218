"""Compiles, for GPUs that are not here, the Triton kernels that layers reach, and judges them.

The real launch code runs, so the kernels have the specializations that they have in serving. It
prints a line for each kernel, and fails if any has a flaw.

A case is FORMATS[@TYPE of the activations][:LAYER], or `engine` for what vLLM's own experts need.
FORMATS is one, or gate and up's + down's, or three. Without a layer a case stands for all three
layers, and without any case all kinds are compiled.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ep_plugin import ExpertMatrix, fused_moe
from ep_plugin.experts import backends, matrix
from ep_plugin.experts.backends import q8, tiled
from ep_plugin.formats import find, is_gguf, mxfp4
from ep_plugin.ops import codebooks, extension, screen
from ep_plugin.ops.device import Device
from ep_plugin.ops.packed import LAYOUTS
from support import kernel_reports
from support.kernel_reports import AMD, KINDS, TARGETS, Product

EXPERTS, TOPK, HIDDEN = 16, 2, 7168


class Layer(NamedTuple):
    """The matmul is not specialized on sizes, but it is on what these differ in."""

    inner: int
    limit: float | None = None
    is_large: bool = False  # past 2 GiB, AMD's loads take other instructions


LAYERS = {
    "tp8": Layer(256),  # R1's slice, whose down matrix has short rows
    "wide": Layer(3072, limit=10.0, is_large=True),  # V4-Pro's
    "ragged": Layer(352),  # V2-Lite's at TP4, which ends within a tile
}


def pretend(arch: str) -> list[Any]:
    """Makes every launch compile for that GPU instead, and add its kernel to the list."""
    kind = ("hip", arch) if arch in AMD else ("cuda", int(arch[3:]))
    target = GPUTarget(*kind, TARGETS[arch].lanes)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launched: list[Any] = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **kwargs: launched.append(kernel.warmup(*args, grid=grid, **kwargs))
    )
    extension._module = MagicMock(DEVICE_TYPE="cpu")
    matrix.describe = lambda device: Device(arch, arch)
    codebooks.on_device = lambda name, device: torch.empty(1, dtype=torch.int32)
    # The others leave some layers of their formats to Triton, which these two never do.
    backends.BACKENDS[:] = [*q8.BACKENDS, tiled.TILED]
    return launched


def make(word: str, rows: int, cols: int, is_large: bool, dtype: torch.dtype) -> ExpertMatrix:
    """Its memory is never touched, and so costs nothing."""

    def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        room = torch.empty(is_large << 31, dtype=torch.uint8)
        return room.view(dtype).resize_(EXPERTS, *shape)

    if is_gguf(word):
        data = empty(torch.uint8, *LAYOUTS[word].shape(rows, cols))
        return ExpertMatrix.from_packed(data, word, rows, cols)
    if word in ("bfloat16", "float16", "float32"):
        return ExpertMatrix(empty(getattr(torch, word), rows, cols))
    name, _, record = word.partition("/")
    format = mxfp4.WITH_FP8 if name == mxfp4.WITH_FP8.word else find(name)
    if record or name == "nvfp4":  # as ops/records.py lays them out
        size, own = (int(record), dtype) if record else (8, torch.uint8)
        shape = (EXPERTS, -(-cols // 128) + (not record), rows // 8, 8 * size // own.itemsize)
        scales = torch.empty(shape, dtype=own).transpose(1, 2)
    else:
        shape = format.scales_shape(EXPERTS, rows, cols)
        scales = torch.empty(shape, dtype=format.torch_scales_dtype)
    codes = matrix.describe(None).fp8 if format.activations == "fp8" else torch.uint8
    return ExpertMatrix(empty(codes, rows, format.width(cols)), format, scales)


def run_layer(kind: str, layer: Layer, launched: list[Any]) -> Iterator[tuple[Any, Product | None]]:
    """Each kernel of every batch size, and for a matmul what it multiplies."""
    words, _, activations = kind.partition("@")
    names = words.split("+")
    names = names[:1] * (3 - len(names)) + names
    dtype = getattr(torch, activations or (words if words.startswith("float") else "bfloat16"))
    unit = find(names[2]).unit[0] if is_gguf(names[2]) else 1
    inner = -(-layer.inner // unit) * unit
    gate, up = (make(name, inner, HIDDEN, layer.is_large, dtype) for name in names[:2])
    down = make(names[2], HIDDEN, inner, layer.is_large, dtype)
    expert_map = torch.arange(EXPERTS, dtype=torch.int32) if layer.is_large else None
    for tokens in backends.token_counts_for_every_kernel(TOPK, EXPERTS, 1 << 14):
        x, ids = torch.empty(tokens, HIDDEN, dtype=dtype), torch.zeros(tokens, TOPK).int()
        launched.clear()
        rest = {"expert_map": expert_map, "swiglu_limit": layer.limit}
        fused_moe(x, gate, up, down, ids.float(), ids, **rest)
        tiles = tiled.default_tiles((gate, up, down), dtype, tokens * TOPK / EXPERTS)
        is_fast = any(tiles in rows for rows in tiled.tables_for(gate.device_info.arch).values())
        products = [
            Product(tile, count, of.weight_format, dtype, is_fast, of.cols)
            for tile, count, of in ((tiles.gate_up, 2, gate), (tiles.down, 1, down))
        ]
        for kernel in launched:
            yield kernel, products.pop(0) if kernel.name == "grouped_matmul_kernel" else None


def run_screens(launched: list[Any]) -> list[Any]:
    ids, names = torch.zeros(4, 6, dtype=torch.int32), torch.zeros(EXPERTS, dtype=torch.int32)
    routing = (ids.float(), ids[0], ids.float(), ids)
    for dtype in (torch.bfloat16, matrix.describe(None).fp8):
        rows = torch.empty(len(ids), HIDDEN, dtype=dtype)
        screen.launch(ids, names, rows, rows, routing)
        screen.launch(ids, names, rows, rows, (None,) * 4)
    return launched


def run_case(arch: str, case: str) -> Iterator[tuple[str, str, Any, Product | None]]:
    launched, (kind, _, only) = pretend(arch), case.partition(":")
    if kind == "engine":
        yield from ((kind, "", kernel, None) for kernel in run_screens(launched))
    elif not (kind.startswith("fp8") and Device(arch, arch).why_no_fp8()):
        for name in [only] if only else LAYERS:
            yield from ((kind, name, *each) for each in run_layer(kind, LAYERS[name], launched))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=KINDS)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=AMD)
    options, seen, failures = parser.parse_args(), set(), 0
    print("target,kind,layer,kernel,tile,lds_bytes,registers,waves,instructions,flaws")
    for arch, case in product(options.targets, options.cases):
        for kind, layer, kernel, what in run_case(arch, case):
            if kernel.hash in seen:
                continue
            seen.add(kernel.hash)
            report = kernel_reports.read(kernel)
            flaws = "; ".join(kernel_reports.flaws(arch, report, what))
            failures += bool(flaws)
            cells = (arch, kind, layer, *(what.labels if what else (kernel.name, "")))
            figures = (report.shared, report.registers or "", report.waves or "")
            print(*cells, *figures, " ".join(report.instructions), flaws, sep=",", flush=True)
    sys.exit(f"{failures} of {len(seen)} kernels have flaws" if failures else 0)


if __name__ == "__main__":
    main()
