"""The ranks that one process runs: one of them, or all as streams of its GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from ep_plugin.ops.library import synchronize
from ep_plugin.options import Options
from ep_plugin.runtime.connect import Connection, Replan
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.ranks.streams import stream_ranks, streams_for
from ep_plugin.tools.ranks.world import CommWorld, shape_of
from ep_plugin.tools.workloads.routings import place_experts

T = TypeVar("T")


def capture(launch: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """On the current stream."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events
    launch()
    graph.capture_end()
    return graph


class LocalRanks:
    def __init__(self, setup: BenchSetup, world: CommWorld) -> None:
        world.ranks.agree(setup.facts())
        self.setup, self.world = setup, world
        self.ranks = list(range(setup.ranks)) if setup.streams else [world.ranks.rank]
        self.owners = place_experts(setup.workload.model.num_experts, setup.shares, "linear")
        self.streams: list[torch.cuda.Stream] = []
        if world.device.type == "cuda":  # a graph cannot be captured on the default stream
            self.streams = streams_for(len(self.ranks))
        if world.shares_gpus:
            world.show("warning: processes take turns on a GPU, and the times show that")

    @property
    def shares_gpus(self) -> bool:
        return self.setup.streams or self.world.shares_gpus

    @contextmanager
    def build(
        self, options: Options | None = None, replan: Replan = tuple
    ) -> Iterator[list[Connection]]:
        """A transport for each of these ranks, built as a load with those options builds it."""
        world, model, capacity = self.world, self.setup.workload.model, self.setup.capacity
        options = options or world.options
        world.started = False  # MORI compiles now
        world.keep_alive()
        if world.device.type == "cuda":
            torch.cuda.empty_cache()  # of earlier graphs, which a capture or an arena cannot claim
        if self.setup.streams:
            shape, kernels = shape_of(model, capacity), world.kernels(model, options)
            with stream_ranks(shape, len(self.ranks), options, replan, kernels.takes_fp8) as ranks:
                yield ranks
            return
        connection = world.connect(options, model, capacity, self.owners, replan)
        yield [connection]
        self.meet()
        connection.transport.close()

    def on(self, index: int) -> AbstractContextManager[Any]:
        """The stream of the rank at that place in `ranks`."""
        return torch.cuda.stream(self.streams[index]) if self.streams else nullcontext()

    def each(self, action: Callable[[int], T]) -> list[T]:
        """Starts action(index) for each rank, and then waits for all of it."""
        synchronize(self.world.device)
        results = []
        for index in range(len(self.ranks)):
            with self.on(index):
                results.append(action(index))
        synchronize(self.world.device)
        return results

    def gather(self, values: list[T]) -> list[T]:
        """Of all ranks, given those of this process's."""
        return [value for theirs in self.world.share(values) for value in theirs]

    def meet(self) -> None:
        synchronize(self.world.device)
        self.world.share(None)
