"""Checks and times the points of `bench experts`, in the process that has the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from ep_plugin.errors import InputError
from ep_plugin.experts import routes
from ep_plugin.experts.backends import Backend, Batch, q8
from ep_plugin.experts.operands import Chunk
from ep_plugin.experts.router import Router
from ep_plugin.experts.routes import last_route
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.synthetic import usable_bytes
from ep_plugin.experts.timing import Inputs, Round, microseconds
from ep_plugin.ops.device import describe
from ep_plugin.tools.bench.experts.batches import as_layer, draw
from ep_plugin.tools.bench.experts.block import BlockShare, Surroundings, steer
from ep_plugin.tools.bench.experts.exact import Exact, wrong
from ep_plugin.tools.bench.experts.floor import Rates
from ep_plugin.tools.bench.experts.report import ExpertsReport, ExpertsRequest, ExpertsRow
from ep_plugin.tools.bench.experts.weights import Share, sliced
from ep_plugin.tools.bench.stats import Stats
from ep_plugin.tools.workloads.workload import Workload, digest

OURS, ROUTES = "ep-plugin", {"grouped": q8.GROUPED, "per_pair": q8.PER_PAIR}

# An engine's kernels for these experts, given RandomExperts' fields; or why one is absent.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
FindBaselines = Callable[..., Mapping[str, Kernel | str]]


class EngineBlock(Protocol):
    """What an engine runs around such a kernel."""

    kernels: str

    def whole(self, kernel: Kernel, x: Tensor) -> Tensor: ...

    def timed(self, kernel: Kernel, x: Tensor) -> Tensor:
        """Without any last step that costs the engine nothing."""


# Of the router, the shared expert's `stored` and `scales`, and the number of ranks.
MakeBlock = Callable[[Router, Sequence[Tensor], Sequence[Tensor], int], EngineBlock]


def time_experts(
    request: ExpertsRequest,
    workload: Workload,
    device: torch.device,
    find_baselines: FindBaselines | None,
    starting: Callable[[str], None],
    alive: Callable[[], None],
    make_block: MakeBlock | None = None,
) -> ExpertsReport:
    """`starting` is told of each point."""
    if request.routes and (problem := routes.why_not_grouped(describe(device))):
        raise InputError(f"{problem}. Leave --routes out.")
    model, block = sliced(workload.model, request.tp), request.block
    shares = [Share(model, format, request.ranks) for format in request.formats]
    blocks = {
        share: BlockShare(share, block, request.ranks * request.tp) for share in shares if block
    }
    rows = []
    for share in shares:
        kernels = _Kernels(request, workload, share, device, find_baselines)
        if block:
            kernels.surround(blocks[share], make_block)
        for tokens in request.tokens:
            starting(f"{share.format}, {tokens} tokens")
            rows.append(kernels.measure(tokens, alive))
        del kernels  # before the next weights are made
    return ExpertsReport(
        model=workload.model,
        ranks=request.ranks,
        local_experts=len(shares[0].held),
        device=describe(device).name,
        torch=str(torch.__version__),
        mode="graph" if request.graph else "eager",
        routing=workload.identity(),
        seed=workload.seed,
        rows=rows,
        tp=request.tp,
        block=block,
    )


def num_calls(tokens: int, device: torch.device) -> int:
    return 1 if device.type == "cpu" else 64 if tokens <= 4 else 16 if tokens <= 64 else 8


class _Kernels:
    """All that is compared on one format, each as a layer for every copy of the weights."""

    def __init__(
        self,
        request: ExpertsRequest,
        workload: Workload,
        share: Share,
        device: torch.device,
        find_baselines: FindBaselines | None,
    ) -> None:
        self._request, self._workload, self._share, self._device = request, workload, share, device
        has_floor = request.floor and find_baselines is not None
        self._rates = Rates.measure(share.formats[0], device) if has_floor else None
        copies = share.make(workload.seed, device, for_baselines=find_baselines is not None)
        self._copies = [copy.experts.with_tiles(request.tuned) for copy in copies]
        self._experts, self._layers = self._copies[0], {OURS: list(map(as_layer, self._copies))}
        for route, backend in ROUTES.items() if request.routes else ():
            self._layers[route] = [partial(_on_backend, copy.experts, backend) for copy in copies]
        self._baselines: dict[str, list[Kernel]] = {}
        self._absent: dict[str, str] = {}
        for copy in copies:
            found = find_baselines(**vars(copy)) if find_baselines else {}
            for name, kernel in found.items():
                if isinstance(kernel, str):
                    self._absent[name] = kernel
                else:
                    self._baselines.setdefault(name, []).append(kernel)
        for name, kernels in self._baselines.items():
            self._layers[name] = [partial(_on_baseline, kernel) for kernel in kernels]
        self._checked = {name: layers[0] for name, layers in self._layers.items()}
        self._block: tuple[BlockShare, Router] | None = None
        self._peer_block: str | None = None
        self._check_room(max(request.tokens))

    def surround(self, share: BlockShare, make_block: MakeBlock | None) -> None:
        """Makes every layer a whole block."""
        made = share.make(self._workload.seed, self._device)
        self._block, self._experts = (share, made[0].router), made[0].around(self._experts)
        self._layers[OURS] = list(map(Surroundings.layer, made, cycle(self._copies)))
        self._checked[OURS] = self._layers[OURS][0]
        if not self._baselines:
            return
        assert make_block is not None
        theirs = []
        for router, shared in made:
            stored, scales = (shared.stored, shared.scales) if shared else ([], [])
            theirs.append(make_block(router, stored, scales, share.num_ranks))
        self._peer_block = theirs[0].kernels
        for name, kernels in self._baselines.items():
            both = zip(theirs, cycle(kernels))
            self._layers[name] = [partial(_in_block, block.timed, kernel) for block, kernel in both]
            self._checked[name] = partial(_in_block, theirs[0].whole, kernels[0])

    def _check_room(self, tokens: int) -> None:
        model, calls = self._workload.model, num_calls(tokens, self._device)
        needed = tokens * (model.hidden * (2 * calls + 12) + 8 * model.num_experts)
        if needed > (usable := usable_bytes(self._device)):
            raise InputError(
                f"--tokens {tokens} needs {needed / 1e9:.1f} GB beside the weights, and "
                f"{self._device} has room for {usable / 1e9:.1f} GB. Give fewer tokens."
            )

    def measure(self, tokens: int, alive: Callable[[], None]) -> ExpertsRow:
        request, share, layers = self._request, self._share, dict(self._layers)
        calls = num_calls(tokens, self._device)
        batches = [draw(self._workload, 1, tokens, index, self._device) for index in range(calls)]
        if self._block:
            batches = [steer(batch, self._block[1]) for batch in batches]
        exact, errors, absent = Exact(share, self._experts, batches), {}, dict(self._absent)
        for name, layer in self._checked.items():
            alive()
            error, problem = exact.judge(layer, baseline=name in self._baselines)
            if problem is None:
                errors[name] = error
            elif name in self._baselines:
                absent[name] = f"in {share.format} at {tokens} tokens it {problem}"
                del layers[name]
            else:
                raise wrong(f"the result of {name} for {share.format} at {tokens} tokens", problem)
        route = last_route()
        assert route is not None

        graph = request.graph and tokens <= (request.eager_above or tokens)
        rounds = [Round(copies, batches, graph) for copies in layers.values()]
        samples = microseconds(rounds, request.warmup, request.rounds, alive)
        ours = [batch.ids[batch.live(share.held)] for batch in batches]
        received, touched = fmean(map(len, ours)), fmean(len(ids.unique()) for ids in ours)
        other_bytes, other_flops = self._block[0].work(tokens) if self._block else (0, 0)
        num_bytes = touched * share.expert_bytes + other_bytes
        flops = received * share.pair_flops + other_flops
        stats = {n: Stats.of([own], num_bytes) for n, own in zip(layers, samples, strict=True)}
        return ExpertsRow(
            tokens=tokens,
            format=share.format,
            routing_digest=digest(batch.ids for batch in batches),
            received=received,
            touched=touched,
            calls=calls,
            weight_copies=len(self._copies),
            route=route.name,
            route_reason=route.reason,
            error=errors.pop(OURS),
            experts=stats[OURS],
            noisy=any(own.noisy for own in stats.values()),
            routes={name: stats[name] for name in ROUTES if name in stats},
            baselines={name: stats[name] for name in self._baselines if name in stats},
            errors=errors,
            absent_baselines=absent,
            floor=self._rates.floor(num_bytes, flops) if self._rates else None,
            peer_block=self._peer_block,
        )


def _on_backend(experts: Experts, backend: Backend, batch: Inputs) -> Tensor:
    """What Experts.run does with that one. No setting holds a back end at every size."""
    out = torch.empty_like(batch.x)
    size = Batch(len(batch.x), batch.ids.shape[1], experts.num_global)
    backend.run(experts, Chunk(batch.x, None, batch.weights, batch.ids, out), size)
    return out


def _in_block(block: Callable[[Kernel, Tensor], Tensor], kernel: Kernel, batch: Inputs) -> Tensor:
    return block(kernel, batch.x)


def _on_baseline(kernel: Kernel, batch: Inputs) -> Tensor:
    return kernel(batch.x, batch.weights, batch.ids)
