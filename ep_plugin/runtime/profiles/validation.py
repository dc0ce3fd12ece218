"""What a well-typed profile can still get wrong, on any device."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.formats import FORMATS
from ep_plugin.options import WIRES, Launch
from ep_plugin.transports.registry import TRANSPORTS, only_for
from ep_plugin.transports.spec import TransportSpec
from ep_plugin.tuning.matching import canonical
from ep_plugin.tuning.profile import Entry, ExpertEntry, LaunchRange, Profile, TileRange
from ep_plugin.tuning.settings import Key, Tile

MAX_NAME = 200
_SIDES = (16, 32, 64, 128, 256, 512)
TILE_VALUES = {
    "pairs": _SIDES,
    "features": _SIDES,
    "depth": _SIDES,
    "warps": (1, 2, 4, 8, 16),
    "stages": tuple(range(1, 9)),
    "transposed": (0, 1),
    "tail": (0, 16, 32, 64),
    "reach": (0, 1024, 2048, 4096),
}

Flaws = Iterator[tuple[str, str]]  # a field, and what is wrong with it


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME and text.isprintable()


def find_flaws(profile: Profile) -> Flaws:
    if not is_name(profile.name):
        yield "name", f"must be 1 to {MAX_NAME} printable characters"
    if not profile.entries:
        yield "entries", "is empty"
    for index, entry in enumerate(profile.entries):
        yield from _under(f"entries[{index}]", _entry(entry))
    for earlier, later in _repeats(canonical(entry.key) for entry in profile.entries):
        yield f"entries[{later}].key", f"is a duplicate of `entries[{earlier}].key`"


def _entry(entry: Entry) -> Flaws:
    key = entry.key
    if (spec := TRANSPORTS.get(key.transport)) is None:
        yield from _one_of("key.transport", key.transport, TRANSPORTS)
        return
    yield from _under("key", _key(key, spec))
    if entry.tp > 1 and key.ranks > 1:
        yield "tp", "is only for a key of one rank, as TP without DP dispatches nothing"
    yield from _ranges("launches", entry.launches, key.capacity)
    for index, launches in enumerate(entry.launches):
        yield from _under(f"launches[{index}]", _launches(launches, spec))
    for index, experts in enumerate(entry.experts):
        yield from _under(f"experts[{index}]", _experts(experts, key))
    for earlier, later in _repeats(
        (e.num_experts, e.intermediate, e.format) for e in entry.experts
    ):
        yield f"experts[{later}]", f"is a duplicate of `experts[{earlier}]`"


def _key(key: Key, spec: TransportSpec) -> Flaws:
    if not canonical(key).gpu:
        yield "gpu", "names no GPU"
    yield from _one_of("wire", key.wire, WIRES)
    if (spec.connect is None) != (key.ranks == 1):
        yield "ranks", f"is {key.ranks}, but local has one rank and other transports have more"
    for name in ("gpus_per_node", "ranks_per_gpu"):
        if getattr(key, name) > key.ranks:
            yield name, f"is {getattr(key, name)}, but counts only what the {key.ranks} rank(s) use"
    if spec.one_host and key.gpus_per_node * key.ranks_per_gpu < key.ranks:
        yield (
            "gpus_per_node",
            f"is too few for {key.ranks} ranks, which {spec.name} has on one host",
        )
    if key.ranks > 1 and key.topk > key.ranks * key.experts_per_rank:
        yield "topk", f"is {key.topk}, more than the ranks have experts"


def _ranges(name: str, ranges: Sequence[LaunchRange | TileRange], capacity: int) -> Flaws:
    for index, span in enumerate(ranges):
        field, low, high = f"{name}[{index}]", span.min_tokens, span.max_tokens
        if low > high:
            yield f"{field}.min_tokens", f"is {low}, over max_tokens {high}"
        if high > capacity:
            yield f"{field}.max_tokens", f"is {high}, over the capacity of {capacity}"
        if span.measured_tokens is not None and span.measured_tokens > capacity:
            yield f"{field}.measured_tokens", f"is over the capacity of {capacity}"
        if span.accepted and not span.has_settings:
            yield f"{field}.accepted", "is true, but the range has no settings"
    for a, b in pairwise(sorted(range(len(ranges)), key=lambda i: ranges[i].min_tokens)):
        if ranges[b].min_tokens <= ranges[a].max_tokens:
            yield f"{name}[{b}].min_tokens", f"overlaps `{name}[{a}]`"


def _launches(span: LaunchRange, spec: TransportSpec) -> Flaws:
    if span.num_qp is not None and not spec.has_rdma:
        yield "num_qp", f"is {only_for(lambda other: other.has_rdma)}, not for {spec.name}"
    for phase, launch in (("dispatch", span.dispatch), ("combine", span.combine)):
        if launch is None or launch == Launch():
            continue
        if spec.launches:
            yield from _under(phase, _launch(launch, spec, spec.launches.max_warps))
        else:
            yield phase, f"is {only_for(lambda other: other.launches)}, not for {spec.name}"


def _launch(launch: Launch, spec: TransportSpec, max_warps: int) -> Flaws:
    if launch.warps and launch.warps > max_warps:
        yield "warps", f"is {launch.warps}, and a block of {spec.name} has at most {max_warps}"
    if launch.rdma_blocks and not spec.has_rdma:
        yield "rdma_blocks", f"is {only_for(lambda other: other.has_rdma)}, not for {spec.name}"
    if launch.blocks == 1 and spec.has_rdma:
        yield "blocks", "must be 2 or more, as some serve RDMA and the rest serve this host"
    if launch.blocks and launch.rdma_blocks and launch.rdma_blocks >= launch.blocks:
        yield "rdma_blocks", f"is {launch.rdma_blocks}, and must be under blocks ({launch.blocks})"


def _experts(experts: ExpertEntry, key: Key) -> Flaws:
    formats = experts.format.split("+")
    for format in formats:
        yield from _one_of("format", format, FORMATS)
    if not max(key.topk, key.experts_per_rank) <= experts.num_experts:
        yield "num_experts", f"is {experts.num_experts}, under the key's topk or experts_per_rank"
    yield from _ranges("ranges", experts.ranges, key.capacity)
    for index, span in enumerate(experts.ranges):
        if (tiles := span.tiles) is not None:
            field = f"ranges[{index}].tiles"
            yield from _under(f"{field}.gate_up", tile_flaws(tiles.gate_up, formats, 2))
            yield from _under(f"{field}.down", tile_flaws(tiles.down, formats, 1))
            if tiles.down.pairs != tiles.gate_up.pairs:
                yield f"{field}.down.pairs", "must equal gate_up's, as the two share one sort"


def tile_flaws(tile: Tile, formats: list[str], matrices: int) -> Flaws:
    for name, values in TILE_VALUES.items():
        yield from _one_of(name, getattr(tile, name), values)
    if matrices == 1 and tile.features == 2 * FP8_BLOCK:  # which FP8 takes in halves
        tile = replace(tile, features=FP8_BLOCK)
    for format in formats:
        if format in FORMATS:
            yield from FORMATS[format].tile_flaws(tile)


def _one_of(field: str, value: object, values: Iterable[object]) -> Flaws:
    if value not in values:
        yield field, f"is {value!r}, and must be one of {', '.join(map(str, values))}"


def _under(parent: str, flaws: Flaws) -> Flaws:
    return ((f"{parent}.{field}", problem) for field, problem in flaws)


def _repeats(items: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    firsts: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        if firsts.setdefault(item, index) != index:
            yield firsts[item], index
