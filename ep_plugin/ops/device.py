"""What the plugin needs to know about a device."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    name: str
    arch: str  # "cpu", "sm_90", "gfx942", ...
    compute_units: int = 0

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability, such as 90. Zero for other devices."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_int8_mma(self) -> bool:
        """Whether csrc/mma.cu runs here."""
        return self.sm >= 80

    @property
    def fp8(self) -> torch.dtype:
        """The encoding that this GPU's own FP8 instructions use, if it has any."""
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    def why_no_fp8(self) -> str | None:
        """Why FP8-block experts cannot run here, or None if they can."""
        if self.is_amd and not self.arch.startswith(("gfx942", "gfx95", "gfx12")):
            return f"FP8 needs gfx942, gfx950 or RDNA4 among AMD GPUs, and this one is {self.arch}"
        if 0 < self.sm < 89:
            return f"FP8 needs sm_89 or later among NVIDIA GPUs, and this one is {self.arch}"
        return None


def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device("cpu", "cpu")
    if device.type != "cuda":
        raise ValueError(f"ep-plugin runs on CPU, CUDA and ROCm devices, not on {device.type}")
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Device(gpu.name, arch, gpu.multi_processor_count)
