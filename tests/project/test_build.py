"""The extension compiles for both vendors, with no GPU here."""

import re
import sys
import zipfile

import pytest
from support.toolchains import (
    NOWHERE,
    build_wheel,
    need_hip,
    need_nvcc,
    run,
)

from ep_plugin import abi

pytestmark = pytest.mark.build
AMD = ["gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
KERNELS = {"dispatch", "combine", "group", "sum", "stamp", "count_layer", "prepare"}
KERNELS |= {"rendezvous", "mark", "quantize", "dequantize", "gate", "choice"}
KERNELS |= {"swiglu_rows", "down_rows"}
KERNELS |= {f"{unit}_{job}" for unit in ("matvec", "mma") for job in ("swiglu", "product")}


def unpack_extension(wheel, backend):
    zipfile.ZipFile(wheel).extractall(wheel.parent)
    (library,) = (wheel.parent / "ep_plugin").glob("_C*.so")
    assert run(sys.executable, "-c", "import _C; print(_C.BACKEND)", cwd=library.parent) == (
        f"{backend}\n"
    )
    return library


def test_hip_compiles_and_links_for_every_architecture_with_no_spills(tmp_path):
    llvm = need_hip().resolve().parent
    output, wheel = build_wheel(tmp_path, EP_PLUGIN_BACKEND="hip", PYTORCH_ROCM_ARCH=";".join(AMD))
    assert "ep-plugin: back end: hip" in output
    assert "warning:" not in output
    library = unpack_extension(wheel, "hip")

    run(llvm / "llvm-objdump", "--offloading", library, cwd=tmp_path)
    for arch in AMD:
        notes = run(
            llvm / "llvm-readelf", "--notes", *library.parent.glob(f"*-{arch}"), cwd=tmp_path
        )
        assert set(re.findall(r"\.name: +\S+?\d([a-z_]+)_kernel", notes)) == KERNELS
        for field in ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size"):
            assert set(re.findall(rf"\.{field}: +(\d+)", notes)) == {"0"}, (arch, field)
        wave = "64" if arch.startswith("gfx9") else "32"
        assert set(re.findall(r"\.wavefront_size: +(\d+)", notes)) == {wave}
        code = run(llvm / "llvm-objdump", "-d", *library.parent.glob(f"*-{arch}"), cwd=tmp_path)
        assert "v_dot4" in code, arch
        assert ("v_cvt_pk_fp8_f32" in code) == (not arch.startswith("gfx11")), arch


def test_nvcc_is_detected_and_spills_next_to_nothing(tmp_path):
    need_nvcc()
    output, wheel = build_wheel(tmp_path, HIPCXX=NOWHERE, CUDAFLAGS="-Xptxas=-v")
    assert "ep-plugin: back end: cuda (found" in output
    assert "warning" not in output
    assert {"80", "90"} <= set(re.findall(r"dispatch_kernel\S* for 'sm_(\d+)'", output))
    shapes = sum(2 if name in abi.GGUF_FORMATS else 4 for name in abi.WGMMA_FORMATS)
    assert len(re.findall(r"wgmma_kernel\S* for 'sm_90a'", output)) == shapes
    assert "serialized" not in output  # ptxas only remarks on it, and the kernel runs far slower
    frames = re.findall(r"Function properties for (\S+) (\d+) bytes stack frame", output)
    assert len(frames) > len(KERNELS)
    for name, size in frames:
        # The GGUF kernels are held to the registers of three resident blocks, which is faster
        # although a few words then live on the stack. MXFP4's wide tiles with FP8 activations need
        # a few more words than a block can have.
        tight = re.search(r"\d(matvec|mma)_[a-z]+_kernel|wgmma_kernel\w+Mxfp4Fp8\w+Li2E", name)
        assert int(size) <= (64 if tight else 0), name
    unpack_extension(wheel, "cuda")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"EP_PLUGIN_BACKEND": "hip", "HIPCXX": NOWHERE}, "=hip, but there is no such compiler"),
        ({"EP_PLUGIN_BACKEND": "cuda", "CUDACXX": NOWHERE}, "=cuda, but there is no such compiler"),
        ({"EP_PLUGIN_BACKEND": "rocm"}, "rocm is not valid. Use hip, cuda or none"),
        (
            {"EP_PLUGIN_BACKEND": "cuda", "CUDACXX": "true", "TORCH_CUDA_ARCH_LIST": "sm_90"},
            "cannot read 'sm_90' in TORCH_CUDA_ARCH_LIST",
        ),
    ],
    ids=["no-hip", "no-nvcc", "backend", "architecture"],
)
def test_a_build_that_cannot_be_what_was_asked_fails(tmp_path, variables, message):
    output, wheel = build_wheel(tmp_path, check=False, **variables)
    assert message in output
    assert wheel is None
