"""Which kernels run for which device, format and batch, and the record of what ran."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ep_plugin.experts.gguf import FORMATS
from ep_plugin.metrics.routes import Reason, Route
from ep_plugin.ops.device import Device

VARIABLE = "EP_PLUGIN_MMID_GROUPED"
Setting = Literal["auto", "on", "off"]

# Up to this many tokens, `grouped` reads every expert once whatever the routing.
DECODE_TOKENS = 16

_RDNA3_RDNA4_CDNA = re.compile(r"gfx(11[05]\w|120\w|908|90a|9[45]\w)")
_latest = threading.local()


class Batch(NamedTuple):
    tokens: int
    topk: int
    num_experts: int  # that the ids range over, on all ranks

    @property
    def pairs_per_expert(self) -> float:
        return self.tokens * self.topk / self.num_experts


class Limits(NamedTuple):
    """The mean number of pairs for each expert above which `tiled` is faster than a route."""

    per_pair: float
    grouped: float


# Both were measured on an H200: for csrc/mma.cu, and for the Triton kernel that other GPUs use.
MMA_LIMITS, TRITON_LIMITS = Limits(0.6, 4.5), Limits(8, 48)


def choose_route(
    device: Device, formats: Sequence[str], batch: Batch, setting: Setting, fits_wgmma: bool = False
) -> Route:
    if device.arch == "cpu":
        return Route("reference", "cpu")
    if fits_wgmma:
        return Route("wgmma", "hopper")
    if not all(format in FORMATS for format in formats):
        return Route("tiled", "format")
    if batch.tokens == 1:
        return Route("per_pair", "one_token")
    limits = MMA_LIMITS if device.has_int8_mma else TRITON_LIMITS
    if batch.tokens > DECODE_TOKENS and batch.pairs_per_expert > limits.grouped:
        return Route("tiled", "large_batch")
    if reason := _why_legacy(device, setting):
        return Route("per_pair" if batch.pairs_per_expert <= limits.per_pair else "tiled", reason)
    return Route("grouped", "default" if setting == "auto" else "opted_in")


def _why_legacy(device: Device, setting: Setting) -> Reason | None:
    if setting == "off":
        return "opted_out"
    if why_not_grouped(device):
        return "unsupported_gpu"
    return "not_opted_in" if device.is_amd and setting == "auto" else None


def why_not_grouped(device: Device) -> str | None:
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
