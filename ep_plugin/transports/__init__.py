"""How tokens reach the ranks that hold their experts, and how the results return.

The registry and the specs in it need no torch, so the contract is imported when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Deadline", "Delivery", "Shape", "Step", "Transport"]

if TYPE_CHECKING:
    from ep_plugin.transports.base import Deadline, Delivery, Shape, Step, Transport
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("ep_plugin.transports.base"), name)
