"""DeepSeek V3.2, which is V3 with an indexer that chooses the tokens to attend to."""

from dataclasses import replace
from typing import Any

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.deepseek import DEEPSEEK2
from ep_plugin.checkpoints.gguf.architectures.table import Key, Source, Tensors, renamed, under


def _derive(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    """It keeps its own class, where V3's goes by the router."""
    return DEEPSEEK2.derive(source, config) | config


def _layer(config: Any, index: int) -> Tensors:
    width = config.index_head_dim
    indexer = parts.indexer_queries(config) | {
        "wk.weight": renamed("indexer.attn_k.weight", width, config.hidden_size),
        "k_norm.weight": renamed("indexer.k_norm.weight", width),
        "k_norm.bias": renamed("indexer.k_norm.bias", width),
    }
    return DEEPSEEK2.layer(config, index) | under("self_attn.indexer", indexer)


DEEPSEEK32 = replace(
    DEEPSEEK2,
    name="deepseek32",
    named_as=DEEPSEEK2.name,
    classes={"DeepseekV32ForCausalLM": ("deepseek_v32",)},
    keys={**DEEPSEEK2.keys, **parts.INDEXER_KEYS, "q_lora_rank": Key("attention.q_lora_rank")},
    derive=_derive,
    layer=_layer,
)
