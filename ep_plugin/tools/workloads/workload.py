"""The tokens of a benchmark point. They depend only on the seed, the rank and the count."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from ep_plugin.errors import InputError
from ep_plugin.tools.workloads.draws import ROUTINGS, Bits
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.traces import RECORDINGS, Trace, read_recording, read_trace

_NAMES = {name: name for name in ROUTINGS} | dict.fromkeys(("grouped", "deepseek"), "group-limited")


class Workload(msgspec.Struct, frozen=True):
    """`batch` numbers further, independent draws of one point. All tensors are on the CPU."""

    model: Model
    routing: str = "uniform"  # a name, or the path of a trace
    seed: int = 0

    def __post_init__(self) -> None:
        if self.routing not in _NAMES:
            self._trace()

    def ids(self, rank: int, tokens: int, batch: int = 0) -> Tensor:
        """int32 [tokens, topk]. Only a trace may hold -1, or repeat an id within a token."""
        if self.routing not in _NAMES:
            return torch.from_numpy(self._trace().window(self.seed, rank, tokens, batch))
        bits = Bits("ids", self.seed, rank, tokens, batch)
        return ROUTINGS[_NAMES[self.routing]](self.model, tokens, bits, self.seed)

    def weights(self, rank: int, tokens: int, batch: int = 0) -> Tensor:
        """FP32 [tokens, topk], each row summing to one."""
        bits = Bits("weights", self.seed, rank, tokens, batch)
        shares = (bits.take(tokens, self.model.topk) + 2**31).double()
        return (shares / shares.sum(1, keepdim=True)).float()

    def identity(self) -> str:
        """Names the routing so that two hosts, or a run and its resumption, can be compared."""
        return _NAMES.get(self.routing) or f"trace:{self._trace().digest}"

    def note(self) -> str | None:
        """For the user, where the routing may not be what was meant."""
        model = self.model
        if _NAMES.get(self.routing) == "group-limited" and model.topk_groups == model.groups:
            return f"{model.name} has no group limit, so group-limited routing equals uniform."
        if self.routing not in _NAMES and (top := self._trace().highest) < 0.75 * model.num_experts:
            return (
                f"the trace's highest id is {top}, but {model.name} has {model.num_experts} "
                "experts. It may be another model's."
            )
        return None

    def _trace(self) -> Trace:
        if self.routing in RECORDINGS:
            return read_recording(self.routing, self.model)
        path = os.path.expanduser(self.routing)  # noqa: PTH111 (Path's raises for an unknown user)
        if not os.path.isfile(path):  # noqa: PTH113 (and for a name that is too long)
            raise InputError(
                f"--routing {self.routing} is neither a routing nor a file. Give "
                f"{', '.join([*ROUTINGS, *RECORDINGS])}, or the path of a saved trace (.npy)."
            )
        return read_trace(Path(path), self.model)


def digest(ids: Iterable[Tensor]) -> str:
    """Of the ids of all ranks, or of all batches."""
    hasher = hashlib.sha256()
    for part in ids:
        hasher.update(repr(list(part.shape)).encode() + part.cpu().numpy().astype("<i4").tobytes())
    return hasher.hexdigest()[:16]
