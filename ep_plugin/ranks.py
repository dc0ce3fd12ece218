"""The ranks that exchange tokens, and how their hosts talk while they set up."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ep_plugin.errors import LoadError

T = TypeVar("T")

_POLL_S = 0.05


@dataclass(frozen=True)
class Ranks:
    host_group: dist.ProcessGroup  # gloo
    device_group: dist.ProcessGroup
    startup_timeout_s: float

    @property
    def rank(self) -> int:
        return self.host_group.rank()

    @property
    def size(self) -> int:
        return self.host_group.size()

    def wait_for_all(self) -> None:
        self.share(None)

    def share(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [None] * self.size
        # A timeout passed to wait() can only shorten the group's own. This one replaces it.
        options = dist.BarrierOptions()
        options.timeout = timedelta(seconds=self.startup_timeout_s)
        options.device = torch.device("cpu")
        try:
            with torch.device("cpu"):
                self.host_group.barrier(options).wait()
                dist.all_gather_object(values, value, self.host_group)
        except RuntimeError as error:
            raise LoadError(
                f"rank {self.rank} did not hear from all its peers while loading "
                f"(startup_timeout_s = {self.startup_timeout_s:g} s). See their logs; if they are "
                f"only slow, raise that option. ({error})"
            ) from error
        return values

    def once(self, name: str, action: Callable[[], bytes]) -> bytes:
        """The first rank that asks for `name` runs `action`, and any that asks gets the result,
        which may not be empty. It is no collective: ranks may ask in any order, or never."""
        if self.size == 1:
            return action()
        store, result = self.host_group.get_group_store(), b""
        if store.add(f"{name}/asked", 1) == 1:
            try:
                result = action()
            finally:
                store.set(name, result)  # type: ignore[arg-type]
            return result
        until = time.monotonic() + self.startup_timeout_s
        # The store's own wait would keep its connection from torch's other threads.
        while not (is_there := store.check([name])) and time.monotonic() < until:
            time.sleep(_POLL_S)
        if not (is_there and (result := store.get(name))):
            raise LoadError(
                f"rank {self.rank} waited for a peer that has failed while loading, or is late "
                f"(startup_timeout_s = {self.startup_timeout_s:g} s). See the other ranks' logs."
            )
        return result

    def sum(self, values: Tensor) -> Tensor:
        """Of a CPU tensor from each rank."""
        self.wait_for_all()
        total = values.clone()
        dist.all_reduce(total, group=self.host_group)
        return total

    def agree(self, facts: Mapping[str, object]) -> None:
        """Stops all ranks, naming the first fact that is not the same on each."""
        first, *others = self.share({name: str(value) for name, value in facts.items()})
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise LoadError(
                        f"the ranks differ in {name}: {value} on rank 0, {theirs.get(name)} on "
                        f"rank {rank}. Start all of them with the same model, flags and versions, "
                        "on the same kind of GPU."
                    )

    def together(self, action: Callable[[], T], fix: str, kind: type[LoadError] = LoadError) -> T:
        """Runs `action` on every rank. If it fails on one, all raise `kind` with its message."""
        failure = None
        try:
            result = action()
        except LoadError as error:
            failure = error.args[0]
        except RuntimeError as error:
            failure = f"{error}. {fix}"
        for rank, message in enumerate(self.share(failure)):
            if message is not None:
                raise kind(f"on rank {rank}: {message}")
        return result
