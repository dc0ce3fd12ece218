"""Which ranks share a host, and which share a GPU."""

import os
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from ep_plugin.transports.ranks import Ranks


@dataclass(frozen=True)
class Topology:
    hosts: tuple[str, ...]  # of each rank
    gpus: tuple[str | None, ...]  # of each rank; None on a CPU

    @classmethod
    def of(cls, ranks: Ranks, device: torch.device) -> Self:
        hosts, gpus = zip(*ranks.share((_host(), _gpu(device))), strict=True)
        return cls(hosts, gpus)

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def on_gpus(self) -> bool:
        return None not in self.gpus

    @property
    def num_hosts(self) -> int:
        return len(set(self.hosts))

    @property
    def gpus_per_node(self) -> int:
        """On the host that has most. A rank on a CPU counts as one."""
        return max(Counter(host for host, _ in set(self._devices())).values())

    @property
    def ranks_per_gpu(self) -> int:
        """On the GPU that has most."""
        return max(Counter(self._devices()).values())

    def _devices(self) -> list[tuple[str, str | int]]:
        return [(host, self.gpus[rank] or rank) for rank, host in enumerate(self.hosts)]


def _host() -> str:
    """Names repeat across machines, and containers of one machine share a boot id. Under torchrun
    each agent is a host."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    boot = boot_id.read_text().strip() if boot_id.exists() else ""
    return f"{socket.gethostname()} {boot} {os.environ.get('GROUP_RANK', '')}"


def _gpu(device: torch.device) -> str | None:
    """Indices mean nothing between processes, and some AMD GPUs report no UUID."""
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.uuid} {gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"
