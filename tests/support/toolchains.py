"""Finds the GPU compilers as the build does, and runs pip with a chosen one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOWHERE = "/no/such/compiler"
_BUILD_VARIABLES = ("EP_PLUGIN_BACKEND", "PYTORCH_ROCM_ARCH", "TORCH_CUDA_ARCH_LIST", "PYTHONPATH")


def need_hip():
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    found = shutil.which(os.environ.get("HIPCXX", str(root / "llvm/bin/clang++")))
    return Path(found or pytest.skip("no HIP compiler; integration/toolchains/hip.sh makes one"))


def need_nvcc():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which(f"{home}/bin/nvcc")
    return Path(found or pytest.skip("no nvcc; integration/toolchains/nvcc.sh installs one"))


def need_image_python():
    """A Python with the versions of vLLM's ROCm image."""
    hint = "no Python like the ROCm image's; integration/toolchains/rocm_image.sh makes one"
    return Path(os.environ.get("EP_PLUGIN_TEST_IMAGE_PYTHON") or pytest.skip(hint))


def run(*command, cwd, check=True, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in _BUILD_VARIABLES} | variables
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == check, done.stdout[-6000:]
    return done.stdout


def build_wheel(folder, check=True, **variables):
    """The build's output, on one line, and the wheel or None."""
    pip = [sys.executable, "-m", "pip", "wheel", "-v", "--no-build-isolation", "--no-deps"]
    output = run(*pip, ROOT, cwd=folder, check=check, **variables)
    return " ".join(output.split()), next(folder.glob("*.whl"), None)
