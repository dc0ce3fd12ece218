"""How tokens reach the ranks that hold their experts, and how the results return."""

from ep_plugin.transports.base import Deadline, Delivery, Shape, Step, Transport

__all__ = ["Deadline", "Delivery", "Shape", "Step", "Transport"]
