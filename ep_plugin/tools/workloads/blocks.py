"""What surrounds a model's routed experts: its router's rule, and its shared expert."""

from typing import Annotated

import msgspec

from ep_plugin.abi import Scoring
from ep_plugin.errors import InputError
from ep_plugin.tools.workloads.models import PRESETS, Model, config_path, read_config

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]


class Block(msgspec.Struct, frozen=True):
    shared_intermediate: int  # of all shared experts together; 0 if there is none
    scoring: Scoring = "softmax"
    bias: bool = False
    renormalize: bool = False
    scale: float = 1.0  # of the routed experts' sum


BLOCKS = {
    "v2-lite": Block(2 * 1408),
    "r1": Block(2048, "sigmoid", bias=True, renormalize=True, scale=2.5),
}


class _Config(msgspec.Struct):
    model_type: str | None = None
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count = 0
    scoring_func: Scoring = "softmax"
    topk_method: str | None = None
    norm_topk_prob: bool = True  # models without the field, such as Mixtral, renormalize
    routed_scaling_factor: Annotated[float, msgspec.Meta(gt=0, le=1 << 10)] = 1.0


def find_block(model: Model) -> Block:
    """Of a model whose block is built as DeepSeek-V2's and V3's are."""
    if model.name in BLOCKS:
        return BLOCKS[model.name]
    if model.name not in PRESETS:
        config = read_config(model.name, config_path(model.name), _Config)
        if config.model_type != "deepseek_v4" and not config.shared_expert_intermediate_size:
            return Block(
                config.n_shared_experts * model.intermediate,
                config.scoring_func,
                bias=config.topk_method == "noaux_tc",
                renormalize=config.norm_topk_prob,
                scale=config.routed_scaling_factor,
            )
    raise InputError(
        f"--block builds the MoE block of DeepSeek-V2 and V3, and {model.name} has another kind. "
        "Leave --block out."
    )
