"""The `ep_plugin` entry of the engine's configuration."""

import json
import re
from typing import Annotated, Literal

import msgspec

from ep_plugin.errors import LoadError

KEY = "ep_plugin"
LL_MAX_TOKENS = 512  # unless the option or a profile says otherwise
OVERLAP_MIN_TOKENS = 256  # of a rank: smaller steps gain next to nothing

_ADDRESS = re.compile(
    r"((\[(?P<v6>[\w.%]*:[\w:.%]*)\]|(?P<host>[\w.-]+)):)?(?P<port>\d{1,5})", re.ASCII
)

# Each wire, and the type of the activations that it carries as they are, unless it quantizes any.
WIRES = {"bf16": "bfloat16", "fp8": None, "fp4": None, "fp16": "float16", "fp32": "float32"}

WireOption = Literal["auto", "bf16", "fp8", "fp4"]
FamilyOption = Literal["auto", "ll", "ht"]
ExpertsOption = Literal["auto", "plugin", "engine"]
Positive = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=7 * 86400)]


class Launch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of one phase's kernel. A field that is None is left to the next source of settings."""

    blocks: Count | None = None
    warps: Count | None = None
    rdma_blocks: Count | None = None


class Geometry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dispatch: Launch = Launch()
    combine: Launch = Launch()
    num_qp: Positive | None = None

    @property
    def needs_rdma(self) -> bool:
        return bool(self.num_qp or self.dispatch.rdma_blocks or self.combine.rdma_blocks)


class Metrics(msgspec.Struct, frozen=True):
    enabled: bool = True
    port: int | str | None = None
    per_layer: bool = False
    per_expert: bool = False

    @property
    def address(self) -> tuple[str, int] | None:
        """Where `port` listens."""
        if self.port is None:
            return None
        found = _ADDRESS.fullmatch(str(self.port))
        if found is None or not 0 < int(found["port"]) < 2**16:
            raise LoadError(
                f"{KEY}.metrics.port = {show_json(self.port)} is not valid. Give a port from 1 to "
                '65535, which listens on loopback, or an address too: "0.0.0.0:9400", "[::]:9400".'
            )
        return found["v6"] or found["host"] or "127.0.0.1", int(found["port"])


class Options(msgspec.Struct, frozen=True):
    enabled: bool = True
    transport: str = "auto"  # or a name in transports.registry
    wire: WireOption = "auto"
    family: FamilyOption = "auto"
    ll_max_tokens: Positive | None = None
    overlap: bool = False
    experts: ExpertsOption = "auto"
    grouped_mmid: Literal["auto", "on", "off"] = "auto"
    profile: str | None = None
    require_profile: bool = False
    geometry: Geometry | None = None
    timeout_s: Seconds = 30.0
    stall_timeout_s: Seconds | None = None  # None follows the engine's own limits
    startup_timeout_s: Seconds | None = None
    allow_untested: bool = False
    metrics: Metrics | bool = True

    @property
    def overlap_from(self) -> int | None:
        return OVERLAP_MIN_TOKENS if self.overlap else None

    @property
    def metrics_settings(self) -> Metrics:
        return Metrics(self.metrics) if isinstance(self.metrics, bool) else self.metrics


def plain_wire(dtype: str) -> str:
    return next(wire for wire, carried in WIRES.items() if carried == dtype)


def show_json(value: object) -> str:
    return json.dumps(value, default=repr)
