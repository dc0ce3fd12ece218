"""The Triton kernels compile for GPUs that are not here, with none of the flaws that
support/kernel_reports.py knows. docs/development.md says what is sampled, and how to run it all."""

import csv
import sys

import pytest
from support.kernel_reports import AMD, INT4
from support.toolchains import ROOT, need_image_python, run

from ep_plugin.abi import GGUF_FORMATS

pytestmark = pytest.mark.build


def compile_cases(python, arch, cases, cache, check=True, command=("-m", "support.compile_triton")):
    output = run(
        python, "-Wignore", *command, *cases, "--targets", arch, cwd=ROOT / "tests", check=check,
        PYTHONPATH=str(ROOT), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache),
    )  # fmt: skip
    lines = [line for line in output.splitlines() if line.startswith(("target,", arch))]
    return list(csv.DictReader(lines))


def in_turn(kinds, arch):
    """This target's share of them."""
    return kinds[list(AMD).index(arch) :: len(AMD)]


def cases_of(family, arch):
    """All tiles of each format, on each target. The variants of INT4 take turns."""
    if family == "dense":
        general = ["float32:ragged", "mxfp4@float16:wide", "q4_k+float32+float32:tp8"]
        return ["bfloat16", "float16:wide", *general, "engine"]
    if family == "fp8":
        return ["fp8_block", "fp8_channel:wide", "fp8_block+bfloat16:tp8"]
    if family == "fp4":
        return ["mxfp4", "mxfp4_fp8", "nvfp4:wide"]
    if family == "int4":
        in_fp16 = (f"{kind}@float16:wide" for kind in in_turn(INT4[::-1], arch))
        return [*in_fp16, *(f"{kind}:ragged" for kind in in_turn(INT4, arch))]
    return [f"{kind}:wide" for kind in GGUF_FORMATS]


@pytest.mark.parametrize(
    ("arch", "family"),
    [
        (arch, family)
        for arch in AMD
        for family in ("dense", "fp8", "fp4", "int4", "gguf")
        if family != "fp8" or not arch.startswith("gfx11")
    ],
)
def test_amds_tiles_have_no_flaw_with_the_triton_of_the_rocm_image(tmp_path, arch, family):
    cases = cases_of(family, arch)
    kernels = compile_cases(need_image_python(), arch, cases, tmp_path)
    assert [kernel for kernel in kernels if kernel["flaws"]] == []
    # Only on gfx950 does a checkpoint that allows FP8 activations have kernels of its own.
    kinds = {case.partition(":")[0] for case in cases} - ({"mxfp4_fp8"}, set())[arch == "gfx950"]
    assert {kernel["kind"] for kernel in kernels} == kinds


@pytest.mark.parametrize(
    ("arch", "cases"),
    [
        ("gfx942", ["fp8_block:tp8", "engine"]),
        ("gfx950", ["mxfp4_fp8:wide"]),
        ("gfx1100", ["bfloat16:tp8"]),
        ("sm_80", ["mxfp4:wide"]),
        ("sm_89", ["bfloat16:wide", "fp8_block:tp8"]),
        ("sm_100", ["int4/8:wide"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else value,
)
def test_some_tiles_have_no_flaw_with_the_oldest_triton(tmp_path, arch, cases):
    pytest.importorskip("triton")
    kernels = compile_cases(sys.executable, arch, cases, tmp_path)
    assert {"gate_up", "down"} <= {kernel["kernel"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["flaws"]] == []


def test_each_flaw_of_a_bad_tile_is_found(tmp_path):
    program = """
from support.compile_triton import main, tiled
from ep_plugin.ops import matmul
from ep_plugin.tuning.settings import Tile, Tiles

tiled.CDNA3["dense"] = 4 * [Tiles(Tile(128, 256, 128, 4, 2), Tile(128, 64, 32, 8, 2))]
matmul.launch_options = lambda *_: {"matrix_instr_nonkdim": 32}
main()
"""
    cases, python = ["bfloat16:tp8"], need_image_python()
    huge, thin = compile_cases(python, "gfx942", cases, tmp_path, False, ("-c", program))
    for flaw in ("spills", "bytes of LDS", "waves on a SIMD", "has no v_mfma_f32_16x16x16_bf16"):
        assert flaw in huge["flaws"]
    assert "16 bytes at a time" in thin["flaws"]
