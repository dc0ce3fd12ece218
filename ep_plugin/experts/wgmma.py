"""The `wgmma` route: Hopper's own kernels, for BF16 activations."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ep_plugin.experts.routes import Batch
from ep_plugin.ops.timers import Span
from ep_plugin.ops.wgmma import Launch, wgmma_pairs
from ep_plugin.tuning.limits import fits_hopper_kernels
from ep_plugin.tuning.table import WgmmaRow, load_table

if TYPE_CHECKING:
    from ep_plugin.experts.swiglu import Experts


def _launch(row: WgmmaRow) -> Launch:
    return Launch(row.pairs, row.stages, row.blocks_per_unit, row.burst, int(row.reads_once))


# For each format: upper limits on the mean number of pairs for each expert, with their launches.
# The blocks are those of one compute unit.
TABLE = {
    format: [(row.max_pairs_per_expert or inf, _launch(row)) for row in rows]
    for format, rows in load_table().wgmma.items()
}
LIMITS = sorted({limit for rows in TABLE.values() for limit, _ in rows[:-1]})


def fits(experts: Experts, dtype: torch.dtype) -> bool:
    gate = experts.gate
    return (
        dtype == torch.bfloat16
        and fits_hopper_kernels(gate.format, gate.cols, gate.rows)
        and all(m.fits_wgmma and m.format == gate.format for m in (gate, experts.up, experts.down))
    )


def unweighted_pairs(
    experts: Experts, x: Tensor, x_scales: Tensor | None, ids: Tensor, batch: Batch, span: Span
) -> tuple[Tensor, Tensor]:
    """Each live pair's result [pairs, hidden], and each pair's local expert or -1."""
    gate, up, down = experts.gate, experts.up, experts.down
    rows = TABLE[gate.format]
    _, launch = rows[sum(batch.pairs_per_expert > limit for limit, _ in rows)]
    launch = launch._replace(blocks=launch.blocks * gate.device_info.compute_units)
    pair_rows = x.new_empty((ids.numel(), down.rows), dtype=torch.bfloat16)
    pair_expert = torch.empty_like(ids)
    wgmma_pairs(
        x, x_scales, ids, experts.expert_map,
        gate.data, gate.scales, up.data, up.scales, down.data, down.scales, gate.format,
        experts.swiglu_limit, list(launch), pair_rows, pair_expert, span.counters, span.place,
    )  # fmt: skip
    return pair_rows, pair_expert
