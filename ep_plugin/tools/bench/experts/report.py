"""What `bench experts` is asked, and what it answers."""

import msgspec

from ep_plugin.tools.bench.stats import Stats
from ep_plugin.tools.workloads.blocks import Block
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning.settings import TileSpan


class ExpertsRequest(msgspec.Struct, frozen=True):
    formats: tuple[str, ...]
    tokens: tuple[int, ...]  # of all ranks
    ranks: int
    graph: bool
    warmup: int
    rounds: int
    routes: bool
    tp: int = 1
    block: Block | None = None
    tuned: tuple[TileSpan, ...] = ()
    eager_above: int | None = None  # tokens, even with `graph`
    floor: bool = True  # beside any baselines


class Floor(msgspec.Struct, frozen=True):
    us: float  # the larger of the next two
    bytes_us: float
    flops_us: float
    copy_gb_per_s: float  # read plus written
    matmul_tflops: float


class ExpertsRow(msgspec.Struct, frozen=True):
    """An error is the relative L2 distance to FP32. Counts are means over the calls."""

    tokens: int
    format: str
    routing_digest: str
    received: float  # pairs that reach this rank's experts
    touched: float  # experts that have a pair
    calls: int  # in one sample
    weight_copies: int
    route: str
    route_reason: str
    error: float
    experts: Stats  # its bytes are the touched weights
    noisy: bool  # for any of the row's Stats
    routes: dict[str, Stats]
    baselines: dict[str, Stats] = msgspec.field(name="peers")
    errors: dict[str, float]  # of the routes and the baselines
    absent_baselines: dict[str, str] = msgspec.field(name="absent_peers")  # with the reason
    floor: Floor | None
    peer_block: str | None = None  # the engine's router and the linear kernel of its shared expert


class ExpertsReport(msgspec.Struct, frozen=True):
    model: Model
    ranks: int
    local_experts: int
    device: str
    torch: str
    mode: str
    routing: str
    seed: int
    rows: list[ExpertsRow]
    ok: bool = True
    tp: int = 1  # `model` is the whole, before it is sliced
    block: Block | None = None
