"""Coordinate descent over the tiles of the two grouped matmuls."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ep_plugin.formats import WeightFormat
from ep_plugin.tuning.settings import Tile, Tiles

SWEEPS = 3
MAX_CANDIDATES = 48  # bounds the compiles of one search
MIN_GAIN = 0.01  # a smaller one is not followed
MAX_SUMS = 128  # FP32 accumulators of a thread; more would spill

_SIZES = (16, 32, 64, 128, 256)

# Gives the microseconds of those of the candidates that run.
Measure = Callable[[Sequence[Tiles]], dict[Tiles, float]]


def descend(
    start: Tiles, start_us: float, others: Sequence[Tiles], format: WeightFormat, measure: Measure
) -> list[tuple[Tiles, float]]:
    """Every candidate that ran, best first. A sweep tries each single step from the best so far,
    and then the best steps of the two matmuls together. The first also tries `others`."""
    times, tried, best = {start: start_us}, {start}, start

    def attempt(candidates: Sequence[Tiles], most: int) -> None:
        fresh = [tiles for tiles in dict.fromkeys(candidates) if tiles not in tried]
        fresh = fresh[: max(0, most + 1 - len(tried))]
        tried.update(fresh)
        times.update(measure(fresh))

    for _ in range(SWEEPS):
        attempt([*others, *neighbours(best, format)], MAX_CANDIDATES - 1)
        ranked = sorted(times, key=times.__getitem__)
        gate_up = next(tiles.gate_up for tiles in ranked if tiles.down == best.down)
        down = next(tiles.down for tiles in ranked if tiles.gate_up == best.gate_up)
        attempt([Tiles(gate_up, down)], MAX_CANDIDATES)
        previous, best = best, min(times, key=times.__getitem__)
        if times[best] > (1 - MIN_GAIN) * times[previous]:
            break
    del times[start]
    return sorted(times.items(), key=lambda item: item[1])


def neighbours(tiles: Tiles, format: WeightFormat) -> list[Tiles]:
    """One step in one field."""
    gate_up, down = tiles.gate_up, tiles.down
    found = [
        Tiles(replace(gate_up, pairs=pairs), replace(down, pairs=pairs))
        for pairs in _beside(gate_up.pairs, _SIZES)
    ]
    for first, second in zip(_steps(gate_up, format), _steps(down, format), strict=True):
        found += [Tiles(tile, down) for tile in first] + [Tiles(gate_up, tile) for tile in second]
    return [t for t in found if _fits_registers(t.gate_up, 2) and _fits_registers(t.down, 1)]


def _steps(tile: Tile, format: WeightFormat) -> Iterator[list[Tile]]:
    for field, values in (
        ("features", _SIZES),
        ("stages", (1, 2, 3, 4, 5, 6)),
        ("warps", (2, 4, 8)),
        ("depth", _SIZES[1:]),
        ("transposed", (0, 1)),
    ):
        near = [replace(tile, **{field: value}) for value in _beside(getattr(tile, field), values)]
        yield [other for other in near if not any(format.tile_flaws(other))]


def _beside(value: int, values: Sequence[int]) -> list[int]:
    return [v for v in values if v < value][-1:] + [v for v in values if v > value][:1]


def _fits_registers(tile: Tile, matrices: int) -> bool:
    return matrices * tile.pairs * tile.features <= MAX_SUMS * 32 * tile.warps
