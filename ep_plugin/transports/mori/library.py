"""What the adapter uses of amd-mori. No other module imports it, and this one only when asked."""

import dataclasses
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ep_plugin.tuning import Bucket, Launch

CHECKED_VERSION = "1.2.4"
VARIABLES = {"dispatch": "MORI_EP_DISP_GEOM", "combine": "MORI_EP_COMB_GEOM"}

# For each phase, the config's names for blocks, RDMA blocks and warps.
GEOMETRY_FIELDS = {
    "dispatch": ("dispatch_block_num", "dispatch_rdma_block_num", "warp_num_per_block"),
    "combine": ("combine_block_num", "combine_rdma_block_num", "combine_warp_num_per_block"),
}
_FIELDS = (
    *("rank", "world_size", "gpu_per_node", "hidden_dim", "max_num_inp_token_per_rank"),
    *("num_experts_per_rank", "num_experts_per_token", "scale_dim", "scale_type_size"),
    *("dispatch_data_type", "combine_data_type", "kernel_backend", "internode_kernel"),
    *("num_qp_per_pe", *GEOMETRY_FIELDS["dispatch"], *GEOMETRY_FIELDS["combine"]),
)
_METHODS = (
    *("dispatch", "combine", "close", "recv_tokens", "recv_weights", "recv_scales"),
    *("combine_in_view", "_internode_geometry_buckets_raw"),
)


class MoriApi:
    def __init__(self) -> None:
        """Loads MORI's native code. Raises whatever that does, or AttributeError if it changed."""
        v2 = "mori.ops.dispatch_combine_v2"
        self.communicator = import_module("mori.cco").Communicator
        self.config = import_module(v2).EpDispatchCombineConfig
        self.op = import_module(f"{v2}.hip_backend").EpDispatchCombineOpHip
        self.wave: int = import_module(f"{v2}.dispatch_combine_op").WAVE
        self._regions = import_module(f"{v2}.internode_regions").internode_regions
        self._look_up = import_module(f"{v2}.internode_tuning_configs").lookup
        fields = {field.name for field in dataclasses.fields(self.config)}
        missing = [name for name in _FIELDS if name not in fields]
        missing += [name for name in _METHODS if not hasattr(self.op, name)]
        if missing:
            raise AttributeError(f"its op has no {', '.join(missing)}")

    def schedule(self, config: Any) -> list[Bucket]:
        """The launches that an op would choose, before it clamps them.

        The config's own fields show only the fallback. This asks an op that was never built,
        because building one is collective.
        """
        rows = object.__new__(self.op)._internode_geometry_buckets_raw(config)
        return [
            Bucket(_launch(*dispatch), _launch(*combine), config.num_qp_per_pe, max_tokens)
            for max_tokens, dispatch, combine in rows
        ]

    def has_table_entry(self, config: Any) -> bool:
        key = config.world_size, config.hidden_dim, config.num_experts_per_token
        return self._look_up(*key, 1) is not None

    def arena_bytes(self, config: Any) -> int:
        return sum(size for _, size in self._regions(config))


def _launch(blocks: int, rdma_blocks: int, warps: int) -> Launch:
    return Launch(blocks, warps, rdma_blocks)


def version() -> str | None:
    if find_spec("mori") is None:
        return None
    return str(getattr(import_module("mori"), "__version__", "unknown"))
