"""Expert weights, and the kernels that run on them.

The back ends can be asked without torch, so these names are imported only when they are used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ep_plugin.experts.functions import fused_moe, mul_mat_id
    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.routes import last_route
    from ep_plugin.experts.swiglu import Experts

__all__ = ["ExpertMatrix", "Experts", "fused_moe", "last_route", "mul_mat_id"]
_MODULES = dict(zip(__all__, ("matrix", "swiglu", "functions", "routes", "functions"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found
