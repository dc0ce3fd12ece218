"""What the plugin needs to know about a device."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops import extension
from ep_plugin.tuning.gpus import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")
_AMD = 0x1002


class Device(Gpu):
    @property
    def fp8(self) -> torch.dtype:
        """The encoding that this GPU's own FP8 instructions use, if it has any."""
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn


def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device("cpu", "cpu")
    if device.type != "cuda":
        raise ValueError(f"ep-plugin runs on CPU, CUDA and ROCm devices, not on {device.type}")
    gpu: Any = torch.cuda.get_device_properties(device)
    if not torch.version.hip:
        found = Device(gpu.name, f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count)
        with suppress(LoadError):  # whatever needs the extension says that it is missing
            if found.runs_hopper and not extension.has_hopper():
                return replace(found, allows_hopper=False)
        return found
    # torch's pci_device_id is the slot on the bus, and not the id of the product.
    slot = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    pci_id = _amd_pci_id(PCI_DEVICES / f"{slot}.0")
    return Device(gpu.name, gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, pci_id)


@cache
def _amd_pci_id(folder: Path) -> int | None:
    """None in a sandbox that hides the bus."""
    try:
        vendor, device = (int((folder / name).read_text(), 16) for name in ("vendor", "device"))
    except OSError:
        return None
    return device if vendor == _AMD else None
