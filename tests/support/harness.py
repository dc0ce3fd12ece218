"""Builds the extension against tests/simt, so that its kernels run on the CPU."""

import importlib.util
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ep_plugin.ops import extension
from ep_plugin.ops.device import Device

ROOT = Path(__file__).parents[2]


def why_not():
    if platform.machine() != "x86_64":
        return "the SIMT harness needs an x86-64 CPU"
    return None if shutil.which("g++") else "the SIMT harness needs g++ 12 or later"


def describe(device):
    """The GPU that the loaded harness stands for."""
    return Device("SIMT", "sm_90" if extension.load().wave_size() == 32 else "gfx942", 4)


def include_flags(folder):
    """For compiling against csrc/. The header that the build generates goes into `folder`."""
    subprocess.run([sys.executable, ROOT / "cmake/abi_header.py", folder / "abi.h"], check=True)
    return [f"-I{ROOT / 'csrc'}", f"-I{folder}"]


def build(folder):
    import pybind11

    includes = [ROOT / "tests/simt", pybind11.get_include(), sysconfig.get_path("include")]
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    compiler += ["-Wall", "-Wno-unknown-pragmas", "-Werror", '-DEP_PLATFORM_OVERRIDE="simt.h"']
    compiler += [*include_flags(folder), *(f"-I{path}" for path in includes)]
    gpu_only = {ROOT / "csrc/common/device_runtime.cu", *ROOT.glob("csrc/hopper/*")}
    kernels = sorted(set(ROOT.glob("csrc/*/*.cu")) - gpu_only)
    sources = [ROOT / "csrc/bindings.cpp", *kernels, *(ROOT / "tests/simt").glob("*.cpp")]

    def link(wave):
        defines = [f"-DSIMT_WAVE={wave}", f"-DSIMT_MODULE=simt{wave}"]
        output = ["-shared", "-o", folder / f"simt{wave}.so"]
        subprocess.run([*compiler, *defines, "-xc++", *sources, *output], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(link, (32, 64)))


@cache
def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
