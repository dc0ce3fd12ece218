"""Builds the extension against tests/simt, so that its kernels run on the CPU."""

import importlib.util
import platform
import shutil
import subprocess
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
    return Device("SIMT", "sm_90" if extension.load().wave_size() == 32 else "gfx942")


def build(folder):
    import pybind11

    includes = [ROOT / "csrc", ROOT / "tests/simt", pybind11.get_include()]
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    compiler += ["-Wall", "-Wno-unknown-pragmas", "-Werror", '-DEP_PLATFORM_OVERRIDE="simt.h"']
    compiler += [f"-I{path}" for path in [*includes, sysconfig.get_path("include")]]
    kernels = [path for path in (ROOT / "csrc").glob("*.cu") if path.name != "runtime.cu"]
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
