"""What a plan is made from: a layer, and the ranks that it is loaded on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ep_plugin.tuning.gpus import Gpu
from ep_plugin.wording import NEUTRAL, Wording


@dataclass(frozen=True)
class Layer:
    hidden: int
    topk: int
    num_experts: int
    capacity: int  # tokens of one rank in one step
    dtype: str = "bfloat16"  # of the activations
    takes_fp8: bool = False  # whether the experts take the FP8 wire's tokens as they are
    # The rank of each expert that this rank can reach. None is the linear placement.
    owners: Sequence[int] | None = None

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def experts_per_rank(self, num_ranks: int) -> int:
        """On the rank that has most."""
        if self.owners is None:
            return -(-self.num_experts // num_ranks)
        return max(Counter(self.owners).values(), default=0)


@dataclass(frozen=True)
class Topology:
    """Which ranks share a host, and which share a GPU."""

    hosts: tuple[str, ...]  # of each rank
    gpus: tuple[str | None, ...]  # of each rank; None on a CPU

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


ALONE = Topology(("here",), (None,))  # where no token leaves its rank


@dataclass(frozen=True)
class Site:
    """What a load finds on its hosts, or a tool is told of them."""

    gpus: Sequence[Gpu]  # of each rank, or of each kind
    topology: Topology = ALONE
    obstacles: Mapping[str, str | None] = field(default_factory=dict)  # found, by transport
    batch_invariant: bool = False  # whether a token's sum may not depend on its rank
    hip: str | None = None  # its version
    wording: Wording = NEUTRAL  # of the engine that runs there
