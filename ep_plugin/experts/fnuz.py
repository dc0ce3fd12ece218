"""FP8 weights from the OCP encoding of checkpoints to FNUZ, which gfx942 multiplies.

In FNUZ the same byte is worth half as much, so the scales double and no value is rounded.
"""

import torch
from torch import Tensor

from ep_plugin.ops.device import Device

OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def is_needed(data: Tensor, device: Device) -> bool:
    return data.dtype == OCP and device.fp8 == FNUZ


def convert_in_place(data: Tensor, scales: Tensor) -> Tensor:
    """Rewrites OCP `data` [experts, rows, cols] and its scales, and gives a FNUZ view of it."""
    for codes in data.view(torch.uint8):  # an expert at a time, as the masks take memory
        codes.masked_fill_(codes == 0x80, 0)  # OCP's -0 would be NaN
        codes.masked_fill_(codes & 0x7F == 0x7F, 0x80)  # and its NaNs would be numbers
    scales.mul_(2)
    return data.view(FNUZ)
