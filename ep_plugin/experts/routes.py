"""The `grouped_mmid` setting, and the record of which kernels ran."""

import os
import re
import threading
from typing import Literal

from ep_plugin.metrics.routes import Route
from ep_plugin.tuning.gpus import Gpu

VARIABLE = "EP_PLUGIN_MMID_GROUPED"
Setting = Literal["auto", "on", "off"]

_RDNA3_RDNA4_CDNA = re.compile(r"gfx(11[05]\w|120\w|908|90a|9[45]\w)")
_latest = threading.local()


def why_not_grouped(device: Gpu) -> str | None:
    """Why the grouped route cannot be turned on for this GPU, or None if it can."""
    if device.sm >= 75 or _RDNA3_RDNA4_CDNA.fullmatch(device.arch):
        return None
    return f"grouped MMID needs NVIDIA Turing or later, RDNA3, RDNA4 or CDNA, not {device.arch}"


def resolve_setting(option: Setting) -> Setting:
    """The `grouped_mmid` option, unless the environment overrides it."""
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {value!r}. Set it to 1 or 0, or unset it.")
    return option if not value else "on" if value == "1" else "off"


def record(route: Route) -> None:
    _latest.route = route


def last_route() -> Route | None:
    """The route of this thread's latest `fused_moe` or `mul_mat_id` call that had tokens, with
    `.name` and `.reason`. A graph replays the route that its capture took."""
    return getattr(_latest, "route", None)
