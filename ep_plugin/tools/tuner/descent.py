"""Coordinate descent over the tiles of the two grouped matmuls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from ep_plugin.ops.matmul import SHORT_ROWS
from ep_plugin.runtime.profiles.validation import TILE_VALUES, tile_flaws
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.settings import Tile, Tiles

SWEEPS = 4
MAX_CANDIDATES = 96  # bounds the compiles of one search
MIN_GAIN = 0.01  # a smaller one is not followed
MAX_SUMS = 128  # FP32 accumulators of a thread; more would spill
MAX_THREADS = 1024  # of a block

# Gives the microseconds of those of the candidates that run.
Measure = Callable[[Sequence[Tiles]], dict[Tiles, float]]


@dataclass(frozen=True)
class TileSpace:
    """The tiles that are worth compiling for one layer on one GPU."""

    gpu: Gpu
    format: str  # as a profile names it
    hidden: int
    inner: int

    def neighbours(self, tiles: Tiles) -> list[Tiles]:
        """One step in one field."""
        gate_up, down = tiles.gate_up, tiles.down
        found = [
            Tiles(replace(gate_up, pairs=pairs), replace(down, pairs=pairs))
            for pairs in _beside(gate_up.pairs, TILE_VALUES["pairs"])
        ]
        for field in TILE_VALUES:
            if field != "pairs":
                found += [Tiles(tile, down) for tile in _steps(gate_up, field)]
                found += [Tiles(gate_up, tile) for tile in _steps(down, field)]
        return [other for other in found if self.has(other, tiles)]

    def has(self, tiles: Tiles, origin: Tiles) -> bool:
        """A tile that is that of `origin` has run already."""
        return all(
            tile == kept or self._fits(tile, kept, *sizes)
            for tile, kept, sizes in (
                (tiles.gate_up, origin.gate_up, (2, self.inner, self.hidden)),
                (tiles.down, origin.down, (1, self.hidden, self.inner)),
            )
        )

    def _fits(self, tile: Tile, origin: Tile, matrices: int, rows: int, cols: int) -> bool:
        threads = tile.warps * (64 if self.gpu.arch.startswith("gfx9") else 32)
        return (
            not any(tile_flaws(tile, self.format.split("+"), matrices))
            and threads <= MAX_THREADS
            and matrices * tile.pairs * tile.features <= MAX_SUMS * threads
            # A TP slice is narrow, and a tile of twice its size would only multiply padding.
            and (tile.features < 2 * rows or tile.features <= origin.features)
            and (tile.depth < 2 * cols or tile.depth <= origin.depth)
            # Elsewhere these two change nothing.
            and (tile.tail < tile.pairs or tile.tail == origin.tail)
            and (cols <= SHORT_ROWS or tile.reach == origin.reach)
        )


def descend(
    start: Tiles, start_us: float, others: Sequence[Tiles], space: TileSpace, measure: Measure
) -> list[tuple[Tiles, float]]:
    """Every candidate that ran, best first. A sweep tries each single step from the best so far,
    and then those that gained together. The first also tries `others`."""
    times, tried, best = {start: start_us}, {start}, start

    def attempt(candidates: Sequence[Tiles], most: int) -> None:
        fresh = [tiles for tiles in dict.fromkeys(candidates) if tiles not in tried]
        fresh = fresh[: max(0, most + 1 - len(tried))]
        tried.update(fresh)
        if fresh:
            times.update(measure(fresh))

    for _ in range(SWEEPS):
        steps = space.neighbours(best)
        attempt([*others, *steps], MAX_CANDIDATES - 1)
        gains = [tiles for tiles in steps if times.get(tiles, times[best]) < times[best]]
        joined = _joined(best, sorted(gains, key=times.__getitem__))
        attempt([tiles for tiles in joined if space.has(tiles, best)], MAX_CANDIDATES)
        previous, best = best, min(times, key=times.__getitem__)
        if times[best] > (1 - MIN_GAIN) * times[previous]:
            break
    del times[start]
    return sorted(times.items(), key=lambda item: item[1])


def _joined(origin: Tiles, gains: Sequence[Tiles]) -> list[Tiles]:
    """The best step of each matmul together; and the best step in every field."""
    gate_up = next((t.gate_up for t in gains if t.down == origin.down), origin.gate_up)
    down = next((t.down for t in gains if t.gate_up == origin.gate_up), origin.down)
    every = Tiles(
        _with_changes(origin.gate_up, [tiles.gate_up for tiles in gains]),
        _with_changes(origin.down, [tiles.down for tiles in gains]),
    )
    return [Tiles(gate_up, down), every]


def _with_changes(origin: Tile, steps: Sequence[Tile]) -> Tile:
    """The first change of a field wins."""
    changes = [item for step in reversed(steps) for item in asdict(step).items()]
    return replace(origin, **{field: n for field, n in changes if n != getattr(origin, field)})


def _steps(tile: Tile, field: str) -> Iterator[Tile]:
    for value in _beside(getattr(tile, field), TILE_VALUES[field]):
        yield replace(tile, **{field: value})


def _beside(value: int, values: Sequence[int]) -> list[int]:
    return [v for v in values if v < value][-1:] + [v for v in values if v > value][:1]
