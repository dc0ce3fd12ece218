"""Stands in for SGLang's compiled kernels. Any name imports, and raises when it is called."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

__path__: list[str] = []

_ABSENT = "sgl_kernel.scalar_type"  # SGLang computes with this as it imports, unless it is missing


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"The slim build of SGLang has no kernel {name}.")

    return kernel


class _Submodules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("sgl_kernel.") and name != _ABSENT:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
