"""What a transport declares of itself. Reading a spec needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ep_plugin.errors import LoadError
from ep_plugin.options import Launch, Options
from ep_plugin.transports.facts import Layer, Site, Topology
from ep_plugin.tuning import Key, Settings

if TYPE_CHECKING:
    from ep_plugin.transports.base import Shape


class MappingError(LoadError):
    """Raised on all ranks, which have freed their buffers and are still in step. `auto` then takes
    another transport."""


@dataclass(frozen=True)
class LaunchRules:
    default: Settings  # where no option, profile or table has any
    max_warps: int
    # (shape, key, compute units, phase, warps) -> how many such blocks a rank can hold at once
    resident_blocks: Callable[["Shape", Key, int, str, int], int]
    # Why a GPU with that many compute units cannot run a launch, as far as is known without it.
    why_not: Callable[[Launch, int], str | None] = lambda launch, compute_units: None
    library: str = ""  # whose own lookup fills in the settings that are not set
    variables: tuple[str, ...] = ()  # of the environment, which win over all settings


@dataclass(frozen=True)
class TransportSpec:
    name: str
    # "module:name" of what makes the Transport from ConnectArgs, on all ranks together. Only a load
    # imports it. It is None for the transport that dispatches nothing.
    connect: str | None
    # Why it cannot carry a layer on that wire between a site's ranks, or None if it can.
    why_not: Callable[[Layer, str, Site], str | None] = lambda layer, wire, site: None
    # The reason that is logged if `auto` takes it without having passed over another.
    why_first: Callable[[Topology], str] = lambda topology: "it is the first that fits"
    # What this host lacks, or None. Each rank calls it alone, with a site of only its own GPU.
    probe: Callable[[Options, Site], str | None] = lambda options, site: None
    needs: str = ""  # what the probe looks for
    launches: LaunchRules | None = None  # None if it has no launch settings
    has_rdma: bool = False  # so it takes num_qp and rdma_blocks, and `auto` skips it on one host
    buffers_per_tier: bool = False  # if so, a profile's entry for a smaller capacity gets a tier
    one_host: bool = False
