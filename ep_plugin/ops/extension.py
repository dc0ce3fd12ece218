"""Loads the compiled extension, or says how to build it."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ep_plugin.errors import LoadError

_module: Any = None


def load() -> Any:
    """The module built from csrc/. There is no slower path to fall back to."""
    global _module
    if _module is None:
        _module = _import()
    return _module


def has_hopper() -> bool:
    return hasattr(load(), "wgmma_experts")


def _import() -> Any:
    backend, toolkit = ("hip", "ROCm") if torch.version.hip else ("cuda", "the CUDA toolkit")
    fix = (
        f"On a machine with {toolkit}, reinstall it from its source folder with "
        f"`EP_PLUGIN_BACKEND={backend} pip install --force-reinstall --no-deps .`"
    )
    package = Path(__file__).parents[1]
    try:
        module = import_module("ep_plugin._C")
    except ModuleNotFoundError:
        if (package.parent / "CMakeLists.txt").exists():
            fix += ", and run Python from outside that folder"
        raise LoadError(f"a GPU needs the extension, and {package} has none. {fix}.") from None
    except ImportError as error:
        raise LoadError(f"the extension in {package} does not load ({error}). {fix}.") from None
    if backend != module.BACKEND:
        raise LoadError(
            f"the extension was built for {module.BACKEND}, but this torch uses {backend}. {fix}."
        )
    # Two HIP runtimes in one process do not know each other's streams. CUDA's share one driver.
    if torch.version.hip and not torch.version.hip.startswith(f"{module.RUNTIME_MAJOR}."):
        raise LoadError(
            f"the extension was built for HIP {module.RUNTIME_MAJOR}, but this torch uses HIP "
            f"{torch.version.hip}. {fix}, with ROCM_PATH set to a ROCm of torch's version."
        )
    return module
