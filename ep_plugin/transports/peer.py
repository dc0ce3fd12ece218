"""Our own dispatch and combine, over peer-mapped memory on one host (csrc/peer.cu)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_plugin.errors import LoadError
from ep_plugin.ops import extension, peer
from ep_plugin.ops.library import on_device
from ep_plugin.ops.peer import RECEIVE, SEND
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.transports.arena import Arena
from ep_plugin.transports.base import Deadline, Delivery, Shape, Step, Transport
from ep_plugin.transports.watchdog import MAX_CAPACITY, Watchdog, tag_of
from ep_plugin.tuning import Settings

_MAX_THREADS = 1024


def why_no_peer(shape: Shape, num_ranks: int) -> str | None:
    """Why the peer kernels cannot carry this shape, or None if they can."""
    for what, value, most in (
        ("ranks", num_ranks, peer.MAX_RANKS),
        ("experts per token", shape.topk, peer.MAX_TOPK),
        ("tokens per step", shape.capacity, MAX_CAPACITY),
    ):
        if value > most:
            return f"peer takes at most {most} {what}, not {value}"
    multiple = peer.ROW_ALIGNMENT // shape.dtype.itemsize
    if shape.hidden % multiple:
        return f"peer needs a hidden size that is a multiple of {multiple}, not {shape.hidden}"
    return None


class PeerTransport(Transport):
    """Made on every rank, and then linked. Ranks may be processes, or streams of one process.

    A phase is one launch. `stages` splits it in two, SEND and later RECEIVE; a send never waits.
    """

    name = "peer"

    def __init__(
        self,
        shape: Shape,
        rank: int,
        num_ranks: int,
        owners: Sequence[int],
        settings: Settings,
        deadline: Deadline,
        device: torch.device,
        first_round: int = 1,
    ) -> None:
        super().__init__(shape)
        if problem := why_no_peer(shape, num_ranks):
            raise LoadError(f'{problem}. Set "transport": "collective".')
        with on_device(device):
            _check_geometry(settings, extension.load().wave_size())
            extension.load().preload_peer_kernels()
        self._settings = settings
        self._num_ranks = num_ranks
        self._arenas: list[int] = []

        rows = num_ranks * shape.capacity
        layout = peer.ArenaLayout.of(rows, shape.hidden * shape.dtype.itemsize, shape.topk)
        self.arena = Arena(layout.size, device)
        self._x = self.arena.view(layout.x, shape.dtype, rows, shape.hidden)
        self._results = self.arena.view(layout.results, shape.dtype, rows, shape.hidden)
        self._weights = self.arena.view(layout.weights, torch.float32, rows, shape.topk)
        self._ids = self.arena.view(layout.ids, torch.int32, rows, shape.topk)

        self._owners = torch.tensor(owners, dtype=torch.int32, device=device)
        self._routes = torch.zeros((shape.capacity, num_ranks), dtype=torch.uint8, device=device)
        state = [first_round] + [0] * (peer.STATE_WORDS - 1)  # flags start at round zero
        self._state = torch.tensor(state, dtype=torch.int64, device=device).int()
        self._watchdog = Watchdog(rank, device, deadline)

    def link(self, arenas: Sequence[int]) -> None:
        """Takes the address, in this process, of each rank's arena."""
        self._arenas = list(arenas)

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
        launch = self._settings.bucket(step.bound).dispatch
        peer.peer_dispatch(
            x, topk_weights, topk_ids, self._owners, *self._round(step),
            launch.blocks, launch.warps, stages, span.counters, span.series,
        )  # fmt: skip
        rows = slice(self._num_ranks * step.bound)
        return Delivery(
            self._x[rows], self._weights[rows], self._ids[rows], self._results[rows], step, len(x)
        )

    def combine(
        self, delivery: Delivery, span: Span = UNTIMED, stages: int = SEND | RECEIVE
    ) -> Tensor:
        out = self._x.new_empty((delivery.num_tokens, self.shape.hidden))
        launch = self._settings.bucket(delivery.step.bound).combine
        peer.peer_combine(
            out, self.shape.topk, *self._round(delivery.step),
            launch.blocks, launch.warps, stages, span.counters, span.series,
        )  # fmt: skip
        return out

    def buffers(self) -> tuple[Tensor, Tensor]:
        return self._x, self._weights

    def close(self) -> None:
        """Frees the buffers, once no rank has work in flight and all have unmapped them."""
        self._watchdog.close()
        self.arena.close()

    def _round(self, step: Step) -> tuple[Tensor, Tensor, Tensor, list[int], int, int, int, int]:
        return (
            self._routes, self.arena.bytes, self._state, self._arenas, self._watchdog.address,
            self.shape.capacity, tag_of(step), step.bound,
        )  # fmt: skip


def _check_geometry(settings: Settings, wave_size: int) -> None:
    most = _MAX_THREADS // wave_size
    for bucket in settings.buckets:
        for phase, launch in (("dispatch", bucket.dispatch), ("combine", bucket.combine)):
            if not (1 <= launch.warps <= most and 1 <= launch.blocks < 2**16):
                raise LoadError(
                    f"geometry.{phase} has {launch.blocks} blocks of {launch.warps} warps. "
                    f"On this GPU use 1 to 65535 blocks, and 1 to {most} warps."
                )
