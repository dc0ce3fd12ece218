"""How much memory a benchmark may take."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import torch

SHARE = 0.8  # the rest is for scratch memory and the check


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        return int(SHARE * torch.cuda.mem_get_info(device)[0])
    free = 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0])
    with suppress(OSError, ValueError):  # no container, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(SHARE * free)
