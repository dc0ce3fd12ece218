"""All that can change a verdict, beside the layer."""

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ep_plugin.runtime.trial.cache import digest
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.table import table_path
from ep_plugin.version import installed_version, version_of

_LIBRARIES = {
    "Triton": ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"),
    "AITER": ("amd-aiter", "aiter"),
    "DeepGEMM": ("deep-gemm",),
    "FlashInfer": ("flashinfer-python",),
    "Humming": ("humming-kernels",),
}
# Those that choose, compile or tune expert kernels, and not those that only say where things are.
_VARIABLE = re.compile(
    r"(AITER|AMDGCN|DG|TRITON)_|(HSA|ROC_GLOBAL)_CU_MASK"
    r"|VLLM_.*(ROCM|MOE|GEMM|TRITON|FLASHINFER|MARLIN|HUMMING|FP8|FP4|TUNED|KERNEL)"
)
_A_PLACE = re.compile(r"CACHE|_DIR$|_HOME$")


def machine(gpu: Gpu) -> dict[str, str]:
    """One rank can measure for the others that are equal in this."""
    return {
        "GPU": f"{', '.join(gpu.names)} ({gpu.arch}, {gpu.compute_units} units)",
        "Hopper kernels": "on" if gpu.runs_hopper else "off",
        "ep-plugin": installed_version(),
        "torch": f"{torch.__version__} for {torch.version.hip or torch.version.cuda}",
        **{name: version_of(*packages) or "none" for name, packages in _LIBRARIES.items()},
    }


def surroundings() -> dict[str, str]:
    """The variables, and our own kernels and tiles, which change within a version of a checkout."""
    package = Path(__file__).parents[2]
    patterns = ("ops/*.py", "experts/**/*.py", "formats/*.py")
    sources = [*sorted(path for own in patterns for path in package.glob(own)), table_path()]
    if extension := getattr(sys.modules.get("ep_plugin._C"), "__file__", None):
        sources.append(Path(extension))
    names = (n for n in os.environ if _VARIABLE.match(n) and not _A_PLACE.search(n))
    return {
        "sources": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        **{name: ascii(os.environ[name]) + _contents(os.environ[name]) for name in names},
    }


def _contents(value: str) -> str:
    """Of the files of tuned tiles that a variable may name, by their sizes and times."""
    found: dict[str, str] = {}
    for path in (Path(part) for part in value.split(os.pathsep) if os.sep in part):
        with suppress(OSError):
            for file in path.iterdir() if path.is_dir() else [path]:
                found[ascii(file)] = f"{file.stat().st_size} {file.stat().st_mtime_ns}"
    return f" {digest(found)}" if found else ""
