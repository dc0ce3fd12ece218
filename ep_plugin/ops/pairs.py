"""Ops over csrc/pairs. A pair is one (token, slot), numbered token * topk + slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_plugin.abi import TILE_WORDS
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, dtype_code, kernel_op, optional_address, stream_of
from ep_plugin.ops.stamps import native_routing, native_span


class Homes(NamedTuple):
    """Buffers on the ranks that the tokens came from, each with a row for each of their pairs."""

    addresses: Sequence[int]
    tokens: int  # of each rank, in the order of the addresses
    first: int = 0  # the place among all those of the first token at hand


def max_tiles(num_pairs: int, num_local: int, tile_rows: int) -> int:
    """Enough for any routing: each expert's first pair can open a tile, then every tile_rows."""
    opened = min(num_pairs, num_local)
    return opened + (num_pairs - opened) // tile_rows


def empty_groups(ids: Tensor, num_local: int, tile_rows: int) -> list[Tensor]:
    """What a sort writes: the pairs in their experts' order, how many pairs and tiles are live,
    and the tiles."""
    tiles = ids.new_empty((max_tiles(ids.numel(), num_local, tile_rows), TILE_WORDS))
    return [ids.new_empty(ids.numel()), ids.new_empty(2), tiles]


def native_grouping(
    ids: Tensor,
    expert_map: Tensor | None,
    num_local: int,
    tile_rows: int,
    pair_expert: Tensor,
    groups: Sequence[Tensor | None],
    counters: Tensor | None,
    place: Sequence[int],
) -> Any:
    """An ep::GroupArgs. With no `groups`, nothing is sorted."""
    num_pairs, (grouped_pairs, num_live, tiles) = ids.numel(), groups or (None,) * 3
    num_global = num_local if expert_map is None else len(expert_map)
    num_tiles = max_tiles(num_pairs, num_local, tile_rows)
    return extension.load().GroupArgs(
        ids=address("ids", ids, torch.int32, *ids.shape),
        expert_map=optional_address("expert_map", expert_map, torch.int32, num_global),
        pair_expert=address("pair_expert", pair_expert, torch.int32, *ids.shape),
        grouped_pairs=optional_address("grouped_pairs", grouped_pairs, torch.int32, num_pairs),
        num_live=optional_address("num_live", num_live, torch.int32, 2),
        tiles=optional_address("tiles", tiles, torch.int32, num_tiles, TILE_WORDS),
        num_pairs=num_pairs,
        num_global=num_global,
        num_local=num_local,
        tile_rows=tile_rows,
        max_tiles=num_tiles,
        span=native_span(counters, place),
    )


@kernel_op("pair_expert", "groups", "counters")
def group_pairs(
    ids: Tensor,
    expert_map: Tensor | None,
    num_local: int,
    tile_rows: int,
    pair_expert: Tensor,
    groups: list[Tensor],
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Sorts the pairs of ids [T, k] by local expert and cuts them into tiles. Opens the span."""
    outputs = (pair_expert, groups, counters, place)
    grouping = native_grouping(ids, expert_map, num_local, tile_rows, *outputs)
    extension.load().group_pairs(grouping, stream_of(ids))


@kernel_op("out", "counters")
def sum_pairs(
    pair_rows: Tensor,
    pair_expert: Tensor,
    out: Tensor,
    counters: Tensor | None = None,
    place: Sequence[int] | None = None,
    ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    num_local: int = 0,
    route: int = -1,
    pair_weights: Tensor | None = None,
    shared_rows: Tensor | None = None,
) -> None:
    """out [T, hidden] = the FP32 sum of each token's live pair_rows, times any pair_weights.
    Any shared_rows [T, hidden] are added for the tokens that have a valid id.

    With `counters`, it counts the ids [T, k] that the pairs came from. In a call's last chunk it
    also counts one of ROUTES[route], and ends a layer that has only experts.

    Given ids and pair_weights, it may find the live pairs from the ids and their placement, and
    read all of those while the last kernel still runs.
    """
    (num_tokens, topk), hidden = pair_expert.shape, out.shape[-1]
    if ids is not None and (ids.shape != pair_expert.shape or num_local < 1):
        raise ValueError(
            f"give the ids [{num_tokens}, {topk}] and the num_local that pair_expert came from, "
            f"not {list(ids.shape)} and {num_local}"
        )
    if ids is None and shared_rows is not None:
        raise ValueError("give the ids with shared_rows, as they tell tokens from padding")
    if not -1 <= route < len(ROUTES):
        raise ValueError(f"there is no route {route}")
    extension.load().sum_pairs(
        pair_rows=address("pair_rows", pair_rows, out.dtype, num_tokens * topk, hidden),
        pair_expert=address("pair_expert", pair_expert, torch.int32, num_tokens, topk),
        out=address("out", out, out.dtype, num_tokens, hidden),
        num_tokens=num_tokens,
        topk=topk,
        hidden=hidden,
        dtype=dtype_code("out", out),
        span=native_span(counters, place or ()),
        routing=native_routing(ids, expert_map, num_local),
        route=route,
        pair_weights=optional_address("weights", pair_weights, torch.float32, num_tokens, topk),
        shared_rows=optional_address("shared_rows", shared_rows, out.dtype, num_tokens, hidden),
        stream=stream_of(out),
    )
