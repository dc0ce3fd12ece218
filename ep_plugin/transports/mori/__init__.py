"""The multi-node RDMA transport, on AMD's MORI."""

from ep_plugin.transports.mori.connect import connect_mori
from ep_plugin.transports.mori.support import why_no_mori

__all__ = ["connect_mori", "why_no_mori"]
