"""What csrc/metrics/layer_timing.h and token_counts.h do, for layers that run on the CPU."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ep_plugin.abi import PHASES, WHOLE_LAYER
from ep_plugin.metrics.counters import EDGES_NS, Counters

Ids = NDArray[Any]


class Traffic(NamedTuple):
    """ep::Traffic: bytes between this rank and others, out in dispatch and back in combine."""

    fixed_out: int = 0  # whatever the routing
    fixed_back: int = 0
    row_out: int = 0  # for each token and each other rank that it goes to
    row_back: int = 0
    rank: int = 0
    experts_per_rank: int = 0  # where rows are found from ids


def observe(counters: Counters, timed: int, batch: int, ns: int) -> None:
    counters.buckets[timed, batch, EDGES_NS[:-1].searchsorted(ns)] += 1
    counters.total_ns[timed, batch] += ns


def finish_layer(counters: Counters, batch: int, layer: int, alone: bool, now: int) -> None:
    dispatch, experts, combine = counters.phase_starts.tolist()
    times = {PHASES.index("experts"): now - dispatch}
    if not alone:
        times = dict(enumerate((experts - dispatch, combine - experts, now - combine)))
    for phase, ns in times.items():
        observe(counters, phase, batch, ns)
        counters.layer_ns[layer, phase] += ns
    observe(counters, WHOLE_LAYER, batch, now - dispatch)
    counters.layer_calls[layer] += 1
    counters.ended[...] = now


def count_input(counters: Counters, ids: Ids, num_global: int, traffic: Traffic) -> None:
    valid = (ids >= 0) & (ids < num_global)
    counters.tokens += valid.any(axis=1).sum()
    counters.invalid_ids += (~valid & (ids != -1)).sum()
    rows = 0
    if traffic.experts_per_rank:
        owners = np.where(valid, ids // traffic.experts_per_rank, traffic.rank)
        rows = sum(len(set(token) - {traffic.rank}) for token in owners.tolist())
    counters.sent_bytes += (
        traffic.fixed_out + rows * traffic.row_out,
        traffic.fixed_back + rows * traffic.row_back,
    )


def count_load(
    counters: Counters, layer: int, ids: Ids, expert_map: Ids | None, num_local: int
) -> None:
    places = np.arange(num_local) if expert_map is None else expert_map
    local = places[ids[(ids >= 0) & (ids < len(places))]]
    local = local[(local >= 0) & (local < num_local)]
    counters.expert_tokens[layer] += len(local)
    width = counters.per_expert.shape[1]
    counters.per_expert[layer] += np.bincount(local, minlength=width)[:width]
