"""A back end for DeepSeek's MoE layer. Its experts and its transports also work with no engine.

An engine imports this package in every process, with the flag on or off, so nothing is imported
here until it is asked for.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ep_plugin.experts.functions import fused_moe, mul_mat_id
    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.routes import last_route
    from ep_plugin.runtime.dispatcher import Dispatcher

__all__ = ["Dispatcher", "ExpertMatrix", "fused_moe", "last_route", "mul_mat_id"]
_MODULES = {"Dispatcher": "runtime.dispatcher", "last_route": "experts.routes"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("torch") is None:
        raise ImportError(
            "ep-plugin needs torch 2.11 or later. It does not install torch, so as never to "
            "replace a ROCm build: install the torch that fits your GPU, or vLLM, which brings one."
        )
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'experts.functions')}"), name)
