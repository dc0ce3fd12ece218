"""What a timed run is asked to build, and how it is to be timed."""

from typing import Literal

import msgspec

from ep_plugin.tools.workloads.workload import Workload


class Method(msgspec.Struct, frozen=True):
    mode: Literal["eager", "graph"]
    warmup: int
    rounds: int


class Setup(msgspec.Struct, frozen=True):
    workload: Workload
    ranks: int
    capacity: int
    method: Method
    streams: bool = False  # the ranks are streams of one process, and not processes

    @property
    def processes(self) -> int:
        return 1 if self.streams else self.ranks

    def facts(self) -> dict[str, object]:
        """By the names of their options. All hosts must have the same."""
        workload = self.workload
        shape = msgspec.structs.asdict(workload.model)
        del shape["name"]  # a path, which may differ between hosts
        del shape["dtype"], shape["gguf_format"], shape["unsupported"]  # the wire stands for them
        return {
            "--model": shape,
            "--routing": workload.identity(),
            "--seed": workload.seed,
            "--ranks": self.ranks,
            "--capacity": self.capacity,
        } | {f"--{name}": value for name, value in msgspec.structs.asdict(self.method).items()}
