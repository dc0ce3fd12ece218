"""GLM-4.5, 4.6 and 4.7. GLM-4.7-Flash has DeepSeek's architecture."""

from typing import Any

from gguf import ExpertGatingFuncType

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.table import Architecture, Key, Source, Tensors
from ep_plugin.checkpoints.gguf.keys import POSITIVE, SIZE, between


def _derive(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    dense = between(0, config["num_hidden_layers"] - 1)
    return {
        **parts.gqa_config(source.keys, config, partial_rope=True),
        "first_k_dense_replace": source.keys.get("leading_dense_block_count", dense, 0),
        "attention_bias": any(f"blk.0.attn_{q}.bias" in source.tensors for q in ("q", "qkv")),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in source.tensors,
        "num_nextn_predict_layers": 0,
    }


def _layer(config: Any, index: int) -> Tensors:
    return {
        **parts.norms(config),
        **parts.gqa(config, config.head_dim, config.use_qk_norm, bias=config.attention_bias),
        **parts.dense_then_moe(config, index, biased=True),
    }


GLM4MOE = Architecture(
    name="glm4moe",
    classes={"Glm4MoeForCausalLM": ("glm4_moe",)},
    keys={
        "intermediate_size": Key("feed_forward_length"),
        "moe_intermediate_size": Key("expert_feed_forward_length"),
        "n_routed_experts": Key("expert_count"),
        "n_shared_experts": Key("expert_shared_count", between(0)),
        "routed_scaling_factor": Key("expert_weights_scale", POSITIVE),
        "norm_topk_prob": Key("expert_weights_norm", bool),
        # Older converters wrote no groups, and no GLM of their time has any.
        "n_group": Key("expert_group_count", SIZE, 1),
        "topk_group": Key("expert_group_used_count", SIZE, 1),
    },
    derive=_derive,
    layer=_layer,
    check=parts.check_groups,
    neutral={"expert_gating_func": int(ExpertGatingFuncType.SIGMOID)},
)
