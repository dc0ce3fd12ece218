"""Our own dispatch and combine, over peer-mapped memory on one host (csrc/comm)."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ep_plugin import abi
from ep_plugin.abi import FAMILIES, RECEIVE, SEND
from ep_plugin.errors import LoadError
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops import extension, wire
from ep_plugin.ops.library import FLOAT_TYPES, address, on_device, stream_of, synchronize
from ep_plugin.ops.pairs import Homes
from ep_plugin.ops.stamps import native_span
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.transports.base import Deadline, Delivery, Shape, Step, Transport
from ep_plugin.transports.peer.arena import Arena, arena_layout
from ep_plugin.transports.peer.spec import most_blocks, why_no_overlap, why_no_peer
from ep_plugin.transports.peer.watchdog import Watchdog, tag_of
from ep_plugin.tuning import Launch, LaunchPlan, plan_for


class PeerTransport(Transport):
    """Made on every rank, and then linked. Ranks may be processes, or streams of one process.

    `stages` splits a phase in two, SEND and later RECEIVE; a send never waits.
    """

    name = "peer"
    blames_peers = True
    device: torch.device

    def __init__(
        self,
        shape: Shape,
        rank: int,
        num_ranks: int,
        owners: Sequence[int],
        plans: Sequence[LaunchPlan],
        deadline: Deadline,
        device: torch.device,
        ranks_per_gpu: int = 1,
        wait_for_all: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(shape)
        sizes = (shape.topk, shape.capacity, shape.hidden, shape.dtype.itemsize)
        if problem := why_no_peer(num_ranks, *sizes):
            raise LoadError(f'{problem}. Set "transport": "collective".')
        with on_device(device):
            extension.load().preload_peer_kernels()
            for plan in plans:
                for bucket in plan.resolved.settings.buckets:
                    _check_launch(bucket.dispatch, "dispatch", plan, shape, ranks_per_gpu)
                    _check_launch(bucket.combine, "combine", plan, shape, ranks_per_gpu)
        self.plans = tuple(plans)
        self._rank, self._num_ranks = rank, num_ranks
        dtype = str(shape.dtype).removeprefix("torch.")
        self._why_no_overlap = why_no_overlap(num_ranks, shape.topk, dtype)
        self._wait_for_all = wait_for_all
        self._all_arenas: list[int] = []
        self._all_results: list[int] = []

        rows, hidden, sent = num_ranks * shape.capacity, shape.hidden, shape.sent
        layout = arena_layout(rows, shape)
        self.arenas = Arena(layout.results, device), Arena(layout.size - layout.results, device)
        arena, results = self.arenas
        self.addresses = [arena.address, results.address]
        self._inbox, self._layout, self.device = arena.bytes, layout, arena.bytes.device
        self._x = arena.view(layout.x, sent.dtype, rows, sent.width)
        self._results = results.view(0, shape.dtype, rows, hidden)
        self._weights = arena.view(layout.weights, torch.float32, rows, shape.topk)
        self._ids = arena.view(layout.ids, torch.int32, rows, shape.topk)
        scales = (layout.scales, sent.scales_dtype, rows, sent.num_scales)
        self._scales = arena.view(*scales) if shape.encoding else None

        self._owners = torch.tensor(owners, dtype=torch.int32, device=device)
        self._routes = torch.zeros(shape.capacity, dtype=torch.int32, device=device)
        state = [1] + [0] * (abi.STATE_WORDS - 1)  # flags start at round zero
        self._state = torch.tensor(state, dtype=torch.int32, device=device)
        self._watchdog = Watchdog(rank, device, deadline)
        kept = (arena.bytes, results.bytes, self._owners, self._routes, self._state)
        self.buffer_bytes = sum(tensor.nbytes for tensor in kept)

    def link(self, addresses: Sequence[Sequence[int]]) -> None:
        """Takes those of each rank, as this process has mapped them."""
        self._all_arenas, self._all_results = map(list, zip(*addresses, strict=True))

    def dispatch(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        step: Step,
        span: Span = UNTIMED,
        stages: int = SEND | RECEIVE,
    ) -> Delivery:
        self.check(x, topk_weights, topk_ids, step)
        if x.data_ptr() % abi.PACK_BYTES:
            raise ValueError(f"token rows must start on multiples of {abi.PACK_BYTES} bytes")
        if step.overlaps and (problem := self._why_no_overlap):
            raise ValueError(problem)
        with on_device(self.device):
            extension.load().peer_dispatch(
                x=address("x", x, x.dtype, *x.shape),
                ids=address("topk_ids", topk_ids, torch.int32, *topk_ids.shape),
                weights=address("topk_weights", topk_weights, torch.float32, *topk_ids.shape),
                owners=self._owners.data_ptr(),
                topk=self.shape.topk,
                num_experts=len(self._owners),
                encoding=wire.ENCODINGS.index(self.shape.encoding),
                x_offset=self._layout.x,
                scales_offset=self._layout.scales,
                ids_offset=self._layout.ids,
                weights_offset=self._layout.weights,
                **self._launch("dispatch", x, step, span, stages),
            )
        rows = slice(self._num_ranks * step.bound)
        return Delivery(
            self._x[rows], self._weights[rows], self._ids[rows], self._results[rows], step, len(x),
            None if self._scales is None else self._scales[rows], (topk_ids, topk_weights),
            Homes(self._all_results, step.bound) if step.overlaps else None,
        )  # fmt: skip

    def combine(
        self, delivery: Delivery, span: Span = UNTIMED, stages: int = SEND | RECEIVE
    ) -> Tensor:
        shape, step = self.shape, delivery.step
        out = self._results.new_empty((delivery.num_tokens, shape.hidden))
        slots = (self._num_ranks - 1) * step.bound * shape.topk * 8  # all get each id and weight
        traffic = Traffic(slots, 0, shape.token_bytes, shape.combined_bytes)
        by_slot = None
        if step.overlaps:
            sent = (*cast(tuple[Tensor, Tensor], delivery.handle), self._owners)
            by_slot = extension.load().Slots(*map(Tensor.data_ptr, sent), shape.topk, len(sent[2]))
            traffic = traffic._replace(row_back=0)  # the kernel counts the slots instead
        with on_device(self.device):
            extension.load().peer_combine(
                out=out.data_ptr(),
                results=self._all_results,
                traffic=extension.load().Traffic(*traffic),
                slots=by_slot,
                **self._launch("combine", out, step, span, stages),
            )
        return out

    def buffers(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._x, self._weights, self._scales

    def position(self) -> tuple[int, str | None]:
        return 0, self._watchdog.long_wait

    def send_probe(self) -> None:
        """Raises this rank's flag in every arena, without ending a round."""
        shape, empty = self.shape, self._results.new_empty
        weights, ids = (empty((0, shape.topk), dtype=t) for t in (torch.float32, torch.int32))
        self.dispatch(empty((0, shape.hidden)), weights, ids, Step(0, 0), stages=SEND)
        synchronize(self.device)

    def receive_probes(self) -> list[int]:
        """Once all have sent theirs: the ranks whose flag did not arrive."""
        flags = self._inbox[: abi.FLAG_BYTES]
        raised = flags.view(len(abi.EXCHANGES), abi.MAX_RANKS, -1).cpu()[0].any(1)
        flags.zero_()
        synchronize(self.device)
        return [rank for rank in range(self._num_ranks) if not raised[rank]]

    def close(self) -> None:
        synchronize(self.device)
        self._watchdog.close()
        for arena in self.arenas:
            arena.unmap_remote()
        self._wait_for_all()
        for arena in self.arenas:
            arena.close()

    def _launch(self, phase: str, x: Tensor, step: Step, span: Span, stages: int) -> dict[str, Any]:
        """The arguments that both kernels take. x has this rank's tokens, or their sums."""
        native, plan = extension.load(), plan_for(self.plans, step.bound)
        launch = getattr(plan.resolved.settings.bucket(step.bound), phase)
        shared = native.Round(
            arenas=self._all_arenas,
            state=self._state.data_ptr(),
            mailbox=self._watchdog.address,
            routes=self._routes.data_ptr(),  # where each token went, for the combine
            tag=tag_of(step, plan.family),
            rank=self._rank,
            num_tokens=len(x),
            bound=step.bound,
            stages=stages,
            row_bytes=self.shape.combined_bytes,
            span=native_span(span.counters, span.place),
        )
        geometry = native.Geometry(FAMILIES.index(plan.family), launch.blocks, launch.warps)
        dtype = FLOAT_TYPES.index(x.dtype)
        return {"round": shared, "dtype": dtype, "geometry": geometry, "stream": stream_of(x)}


def _check_launch(
    launch: Launch, phase: str, plan: LaunchPlan, shape: Shape, ranks_per_gpu: int
) -> None:
    given = (
        f"geometry.{phase} has {launch.blocks} blocks of {launch.warps} warps for family "
        f"{plan.family} (source: {plan.resolved.source})."
    )
    most = abi.MAX_BLOCK_THREADS // extension.load().wave_size()
    if not launch.warps or not 1 <= launch.warps <= most:
        raise LoadError(f"{given} On this GPU use 1 to {most} warps.")
    most = most_blocks(phase, plan.family, shape, launch.warps, ranks_per_gpu)
    if not launch.blocks or not 1 <= launch.blocks <= most:
        shared = f" for each of the {ranks_per_gpu} ranks on it" if ranks_per_gpu > 1 else ""
        raise LoadError(f"{given} This GPU holds {most} of those at once{shared}: use 1 to {most}.")
