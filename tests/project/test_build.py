"""The extension compiles for both vendors, and so do the Triton kernels, with no GPU here."""

import json
import re
import sys
import zipfile

import pytest
from support.toolchains import (
    NOWHERE,
    ROOT,
    build_wheel,
    need_hip,
    need_image_python,
    need_nvcc,
    run,
)

from ep_plugin import abi

pytestmark = pytest.mark.build
AMD = ["gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
KERNELS = {"dispatch", "combine", "group", "sum", "stamp", "count_layer", "prepare"}
KERNELS |= {"rendezvous", "mark", "quantize", "dequantize", "gate", "choice"}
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


TRITON_CASES = [  # with the most shared memory in KiB, and the matrix instruction
    ("gfx942", "bfloat16", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx942", "float32", 64, r"v_mfma_f32_\w+_f32"),
    ("gfx942", "fp8", 64, r"v_mfma_f32_\w+_fp8_fp8"),
    ("gfx942", "fp8_channel", 64, r"v_mfma_f32_\w+_fp8_fp8"),
    ("gfx950", "fp8", 160, r"v_mfma_\w+_(fp8_fp8|f8f6f4)"),
    ("gfx1151", "bfloat16", 64, r"v_wmma_f32_\w+_bf16"),
    ("gfx1201", "fp8", 64, r"v_wmma_f32_\w+_fp8_fp8"),
    ("sm_90", "fp8", 227, r"wgmma\S+e4m3"),
    ("gfx942", "mxfp4", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx950", "mxfp4", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx1151", "mxfp4", 64, r"v_wmma_f32_\w+_bf16"),
    ("gfx1201", "mxfp4", 64, r"v_wmma_f32_\w+_bf16"),
    ("sm_80", "mxfp4", 99, r"mma.sync\S+bf16"),
    ("sm_90", "mxfp4", 227, r"mma\S+bf16"),
    ("gfx942", "nvfp4", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx1151", "int4_g128_zp_fp16", 64, r"v_wmma_f32_\w+_f16"),
    ("gfx942", "q4_k+q6_k", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx950", "q6_k+q8_0", 160, r"v_mfma_f32_\w+_bf16"),
    ("gfx1151", "q5_k+q4_0", 64, r"v_wmma_f32_\w+_bf16"),
    ("gfx1201", "q8_0+q5_0", 64, r"v_wmma_f32_\w+_bf16"),
    ("gfx942", "iq1_m+iq3_s", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx942", "q3_k+q4_1", 64, r"v_mfma_f32_\w+_bf16"),
    ("gfx1100", "iq2_xs+q2_k", 64, r"v_wmma_f32_\w+_bf16"),
]


def compile_triton(triton, arch, kind, cache):
    """With the oldest Triton that is supported, or with the version of vLLM's ROCm image."""
    if triton == "oldest":
        pytest.importorskip("triton")
    python = sys.executable if triton == "oldest" else need_image_python()
    output = run(
        python, "-Wignore", "-m", "support.compile_triton", arch, kind, cwd=ROOT / "tests",
        PYTHONPATH=str(ROOT), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache),
    )  # fmt: skip
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("triton", ["oldest", "image"])
def test_the_kernel_around_vllms_experts_compiles_ahead_of_time(tmp_path, triton):
    kernels = compile_triton(triton, "gfx942", "engine", tmp_path)
    assert [(kernel["name"], kernel["spills"]) for kernel in kernels] == [("screen_kernel", 0)] * 4


@pytest.mark.parametrize(
    ("triton", "arch", "kind", "shared_kib", "instruction"),
    [("oldest", *case) for case in TRITON_CASES]
    + [("image", *case) for case in TRITON_CASES if case[0] in AMD],
)
def test_triton_kernels_compile_ahead_of_time(
    tmp_path, triton, arch, kind, shared_kib, instruction
):
    kernels = compile_triton(triton, arch, kind, tmp_path)
    matmuls = [kernel for kernel in kernels if kernel["name"] == "grouped_matmul_kernel"]
    assert len(matmuls) >= 4
    assert (len(kernels) > len(matmuls)) == kind.startswith("fp8")
    assert all(kernel["shared"] <= shared_kib << 10 and not kernel["spills"] for kernel in kernels)
    assert all(re.search(instruction, " ".join(kernel["matrix"])) for kernel in matmuls), matmuls
    if kind.startswith("fp8"):
        encoding, most = ("f8E4M3FNUZ", 240) if arch == "gfx942" else ("f8E4M3FN", 448)
        for kernel in kernels:
            assert kernel["fp8_types"] == [encoding]
            assert kernel in matmuls or pytest.approx(1 / most) in kernel["constants"]
