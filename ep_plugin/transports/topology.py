"""Finds out which ranks share a host, and which share a GPU."""

import os
import socket
from pathlib import Path
from typing import Any

import torch

from ep_plugin.ranks import Ranks
from ep_plugin.transports.facts import Topology


def find_topology(ranks: Ranks, device: torch.device) -> Topology:
    return Topology(*zip(*ranks.share((_host(), gpu_id(device))), strict=True))


def _host() -> str:
    """Names repeat across machines, and containers of one machine share a boot id. Under torchrun
    each agent is a host."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    boot = boot_id.read_text().strip() if boot_id.exists() else ""
    return f"{socket.gethostname()} {boot} {os.environ.get('GROUP_RANK', '')}"


def gpu_id(device: torch.device) -> str | None:
    """Indices mean nothing between processes, and some AMD GPUs report no UUID."""
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.uuid} {gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"
