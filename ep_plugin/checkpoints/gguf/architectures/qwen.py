"""Qwen3's MoE models."""

from typing import Any

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.table import (
    Architecture,
    Key,
    Routed,
    Source,
    Tensors,
)


def _derive(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    """The format has no key for norm_topk_prob, and llama.cpp always normalizes."""
    return parts.gqa_config(source.keys, config) | {"norm_topk_prob": True}


def _layer(config: Any, index: int) -> Tensors:
    count, hidden = config.num_experts, config.hidden_size
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    return {
        **parts.norms(config),
        **parts.gqa(config, head_dim, qk_norm=True, bias=getattr(config, "attention_bias", False)),
        "mlp.gate.weight": (count, hidden),
        "mlp.experts": Routed(count, config.moe_intermediate_size, hidden),
    }


QWEN3MOE = Architecture(
    name="qwen3moe",
    classes={"Qwen3MoeForCausalLM": ("qwen3_moe",)},
    keys={
        "num_experts": Key("expert_count"),
        "moe_intermediate_size": Key("expert_feed_forward_length"),
    },
    derive=_derive,
    layer=_layer,
)
