"""The layer that a trial is about, and how either side is timed on it."""

from dataclasses import dataclass
from statistics import median

import torch

from ep_plugin.experts.synthetic import expert_bytes
from ep_plugin.experts.timing import Inputs, Layer, Round, microseconds
from ep_plugin.formats import WeightFormat
from ep_plugin.transports.base import Shape
from ep_plugin.tuning.settings import TileSpan

_PROCESS_BYTES = 1 << 30  # that the driver takes for one more process


@dataclass(frozen=True)
class Case:
    """One rank's part of a layer. The shape's capacity is the rows of its largest call."""

    shape: Shape
    format: WeightFormat
    inner: int
    places: tuple[int, ...]  # of each expert on this rank, or -1
    rows: tuple[int, ...]  # of the calls to time
    graph_rows: int = 0  # up to which the server replays a graph, and the host's time is nothing
    swiglu_limit: float | None = None
    tiles: tuple[TileSpan, ...] = ()  # a profile's, by the rows of a call
    dispatches: bool = False  # over our transport, with the shape's encoding on the wire

    @property
    def needed_bytes(self) -> int:
        """For both sides' weights, and generously for their scratch memory."""
        shape, held = self.shape, sum(place >= 0 for place in self.places)
        weights = held * expert_bytes((self.format, self.format), shape.hidden, self.inner)
        pair = (shape.hidden + 2 * self.inner) * shape.dtype.itemsize
        tokens = self.dispatches * shape.capacity * shape.sent.item_bytes
        return 2 * weights + tokens + 3 * max(self.rows) * shape.topk * pair + _PROCESS_BYTES

    def batches(self, device: torch.device) -> dict[int, list[Inputs]]:
        """The same on both sides. Each call has other experts, so that no cache holds them."""
        shape, random = self.shape, torch.Generator(device).manual_seed(0)

        def draw(*size: int) -> torch.Tensor:
            return torch.rand(size, generator=random, dtype=torch.float32, device=device)

        size = (max(self.rows), shape.hidden)
        x = torch.randn(size, generator=random, dtype=shape.dtype, device=device)
        batches: dict[int, list[Inputs]] = {}
        for rows in self.rows:
            calls = 1 if device.type == "cpu" else 16 if rows <= 64 else 4 if rows <= 1024 else 2
            ids = (draw(rows, shape.num_experts).topk(shape.topk).indices for _ in range(calls))
            weights = (draw(rows, shape.topk) + 0.5) / shape.topk
            batches[rows] = [Inputs(x[:rows], weights, own.int()) for own in ids]
        return batches


class Stopwatch:
    def __init__(self, layer: Layer, batches: dict[int, list[Inputs]], graph_rows: int) -> None:
        """Every size runs before any is captured, as a workspace moves when it grows."""
        for rows in sorted(batches, reverse=True):
            layer(batches[rows][0])
        self._rounds = {
            rows: Round([layer], own, graph=own[0].x.is_cuda and rows <= graph_rows)
            for rows, own in batches.items()
        }

    def time(self, rows: int) -> float:
        """The microseconds of a call. The device is idle when it returns."""
        return median(microseconds([self._rounds[rows]], warmup=1, rounds=3)[0])
