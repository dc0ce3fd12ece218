"""How tokens reach the ranks that hold their experts, and how the results return."""

from ep_plugin.transports.base import Deadline, Delivery, Shape, Step, Transport
from ep_plugin.transports.connect import Connection, connect

__all__ = ["Connection", "Deadline", "Delivery", "Shape", "Step", "Transport", "connect"]
