"""The options of the commands that start ranks, declared once."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from inspect import Signature, signature
from typing import TYPE_CHECKING

import msgspec

from ep_plugin.cli import arguments, flags
from ep_plugin.errors import InputError
from ep_plugin.options import Options
from ep_plugin.tools.ranks.torchrun import is_first, under_torchrun
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.sharding import read_sharding

if TYPE_CHECKING:
    from ep_plugin.tools.ranks.setup import BenchSetup


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no option groups. This offers it the fields of the command's first parameter."""
    first, *own = signature(command).parameters.values()
    shared = signature(first.annotation).parameters

    @wraps(command)
    def run(**given: object) -> None:
        command(first.annotation(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run


@dataclass(frozen=True)
class RankFlags:
    model: flags.Model = "v2-lite"
    ranks: flags.Ranks = None
    transport: flags.Transport = "auto"
    device: flags.Device = "auto"
    seed: flags.Seed = 0
    timeout: flags.Timeout = flags.DEFAULTS.timeout_s
    startup_timeout: flags.StartupTimeout = flags.STARTUP_TIMEOUT_S
    allow_untested: flags.AllowUntested = False
    as_json: flags.Json = False

    def num_ranks(self, model: Model) -> int | None:
        """None leaves it to the number of GPUs."""
        num_ranks = arguments.given_ranks(self.ranks)
        arguments.check_ranks(num_ranks, model, self.transport)
        return num_ranks


@dataclass(frozen=True)
class TransportFlags(RankFlags):
    wire: flags.Wire = "auto"
    family: flags.Family = "auto"
    dtype: flags.Dtype = "auto"
    ll_max_tokens: flags.LlMaxTokens = None

    def options(self, geometry: str | None, **own: object) -> Options:
        return arguments.parse_options(
            geometry, transport=self.transport, wire=self.wire, family=self.family,
            ll_max_tokens=self.ll_max_tokens, timeout_s=self.timeout,
            startup_timeout_s=self.startup_timeout, allow_untested=self.allow_untested, **own,
        )  # fmt: skip


@dataclass(frozen=True)
class TimingFlags(TransportFlags):
    routing: flags.Routing = "uniform"
    mode: flags.Mode = "auto"
    warmup: flags.Warmup = 20
    rounds: flags.Rounds = 30

    def set_up(
        self, options: Options, model: Model, counts: tuple[int, ...], capacity: int
    ) -> "BenchSetup":
        num_ranks = self.num_ranks(model)
        arguments.check_counts(counts, capacity)
        arguments.check_timed_counts(counts)
        arguments.need_torch()
        from ep_plugin.tools.ranks.setup import TimingMethod, set_up
        from ep_plugin.tools.workloads.workload import Workload

        workload = Workload(model, self.routing, self.seed)
        if (note := workload.note()) and is_first():
            print(f"note: {note}", file=sys.stderr)
        method = TimingMethod(self.mode, self.warmup, self.rounds)
        return set_up(options, workload, num_ranks, capacity, self.device, method)


@dataclass(frozen=True)
class TuningFlags(TimingFlags):
    tp: flags.Tp = None
    ep: flags.Ep = False

    def set_up(
        self, options: Options, model: Model, counts: tuple[int, ...], capacity: int
    ) -> "BenchSetup":
        if (sharding := read_sharding(self.tp, self.ep, self.ranks)) is None:
            return super().set_up(options, model, counts, capacity)
        if under_torchrun():
            raise InputError("--tp measures on one GPU. Start it without torchrun.")
        if self.transport not in ("auto", "local") or self.wire != "auto":
            raise InputError("under --tp no token is dispatched. Leave --transport and --wire out.")
        alone = replace(self, ranks=1, tp=None, ep=False)
        setup = alone.set_up(options, sharding.of(model), counts, capacity)
        return msgspec.structs.replace(setup, sharding=sharding)
