"""Granite 3's MoE models."""

from typing import Any

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.table import (
    Architecture,
    Key,
    Routed,
    Source,
    Tensors,
)
from ep_plugin.checkpoints.gguf.keys import POSITIVE


def _derive(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    attention = parts.gqa_config(source.keys, config)
    scale = source.keys.get("attention.scale", POSITIVE, attention.pop("head_dim") ** -0.5)
    return attention | {"attention_multiplier": scale}


def _layer(config: Any, index: int) -> Tensors:
    count, hidden = config.num_local_experts, config.hidden_size
    return {
        **parts.norms(config),
        **parts.gqa(config, hidden // config.num_attention_heads, paired=True),
        "block_sparse_moe.router.layer.weight": (count, hidden),
        "block_sparse_moe.experts": Routed(count, config.intermediate_size, hidden),
    }


GRANITEMOE = Architecture(
    name="granitemoe",
    classes={"GraniteMoeForCausalLM": ("granitemoe",)},
    keys={
        "num_local_experts": Key("expert_count"),
        "intermediate_size": Key("feed_forward_length"),
        "embedding_multiplier": Key("embedding_scale", POSITIVE, 1.0),
        "residual_multiplier": Key("residual_scale", POSITIVE, 1.0),
        "logits_scaling": Key("logit_scale", POSITIVE),
    },
    derive=_derive,
    layer=_layer,
    neutral={"rope.scaling.finetuned": True},  # which the converter clears for a model without RoPE
)
