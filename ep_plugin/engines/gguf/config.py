"""A transformers configuration from the metadata of a deepseek2 GGUF."""

import logging
from typing import Any

from gguf import ExpertGatingFuncType

from ep_plugin.engines.gguf.checkpoint import Checkpoint
from ep_plugin.errors import LoadError

ARCHITECTURE = "deepseek2"

logger = logging.getLogger(__name__)

_MEND = "Name the original model's configuration with --hf-config-path."
_SCORING = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
# For files from before llama.cpp stored expert groups: V3 and R1, and V2.
_PUBLISHED_GROUPS = {("sigmoid", 256): (8, 4), ("softmax", 160): (8, 3)}


class _Keys:
    """The metadata under "deepseek2."."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{ARCHITECTURE}.{key}", default)
        return float(f"{value:.7g}") if isinstance(value, float) else value  # it was an FP32

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise LoadError(f"the GGUF's metadata has no {ARCHITECTURE}.{key}. {_MEND}")
        return value


def check_architecture(checkpoint: Checkpoint) -> None:
    if (found := checkpoint.metadata.get("general.architecture")) != ARCHITECTURE:
        raise LoadError(
            f"the GGUF's architecture is {found}, not {ARCHITECTURE}. Serve a DeepSeek V2, V3 or "
            "R1 model, or leave the ep_plugin flag out."
        )


def model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The content of a config.json."""
    keys, metadata = _Keys(checkpoint.metadata), checkpoint.metadata
    routing = _routing(keys, any("exp_probs_b" in name for name in checkpoint.tensors))
    version = 3 if routing["scoring_func"] == "sigmoid" else 2
    return {
        "architectures": [f"DeepseekV{version}ForCausalLM"],
        "model_type": f"deepseek_v{version}",
        "dtype": "bfloat16",
        "vocab_size": len(metadata.get("tokenizer.ggml.tokens", ())) or keys["vocab_size"],
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        "tie_word_embeddings": False,
        "max_position_embeddings": keys["context_length"],
        "num_hidden_layers": keys["block_count"] - keys.get("nextn_predict_layers", 0),
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(keys),
        **_attention(keys),
        **routing,
    }


def _attention(keys: _Keys) -> dict[str, Any]:
    """Files with a split attn_kv_b describe MLA as one wide head, and keep the true head sizes
    under *_mla. Older files have them under the plain names."""
    if keys.get("attention.temperature_scale"):
        raise LoadError(f"the GGUF scales attention by position, unlike DeepSeek. {_MEND}")
    rope_dim = keys["rope.dimension_count"]
    key_dim = keys.get("attention.key_length_mla") or keys["attention.key_length"]
    return {
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": keys["attention.head_count"],
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": keys.get("attention.value_length_mla") or keys["attention.value_length"],
    }


def _rope(keys: _Keys) -> dict[str, Any]:
    theta, kind = keys.get("rope.freq_base", 10000.0), keys.get("rope.scaling.type", "none")
    if kind == "none":
        return {"rope_type": "default", "rope_theta": theta}
    if kind != "yarn":
        raise LoadError(f"the GGUF's RoPE scaling is {kind}, where DeepSeek's is yarn. {_MEND}")
    # The file has a tenth of mscale_all_dim, and no mscale, which in DeepSeek's models equals it.
    all_dim = round(10 * keys.get("rope.scaling.yarn_log_multiplier", 0.0), 6)
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": keys["rope.scaling.factor"],
        "original_max_position_embeddings": keys["rope.scaling.original_context_length"],
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
        "mscale": all_dim or 1.0,
        "mscale_all_dim": all_dim,
    }


def _routing(keys: _Keys, has_bias: bool) -> dict[str, Any]:
    gating = keys.get("expert_gating_func") or ExpertGatingFuncType.SOFTMAX  # older than V3
    if gating not in _SCORING:
        raise LoadError(f"the GGUF's expert_gating_func {gating} is not DeepSeek's. {_MEND}")
    if has_bias and gating != ExpertGatingFuncType.SIGMOID:
        raise LoadError(f"the GGUF has a routing bias but no sigmoid expert_gating_func. {_MEND}")
    groups, chosen = _groups(keys, _SCORING[gating], has_bias)
    unbiased_method = "greedy" if groups == 1 else "group_limited_greedy"
    return {
        "n_routed_experts": keys["expert_count"],
        "n_shared_experts": keys.get("expert_shared_count") or None,
        "num_experts_per_tok": keys["expert_used_count"],
        "n_group": groups,
        "topk_group": chosen,
        "scoring_func": _SCORING[gating],
        "topk_method": "noaux_tc" if has_bias else unbiased_method,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }


def _groups(keys: _Keys, scoring: str, has_bias: bool) -> tuple[int | None, int | None]:
    """How many groups the experts form, and how many of them a token may use. None if unknown."""
    if (groups := keys.get("expert_group_count")) is not None:
        return (groups, keys["expert_group_used_count"]) if groups > 1 else (1, 1)
    if published := _PUBLISHED_GROUPS.get((scoring, keys["expert_count"])):
        logger.warning(
            "ep-plugin: the GGUF names no expert groups. Unless --hf-overrides has others, those "
            "of DeepSeek's models of this shape are used: n_group %d and topk_group %d.",
            *published,
        )
        return published
    return (None, None) if has_bias else (1, 1)


def check_groups(config: Any) -> None:
    """Of the final configuration. Routing without its groups, a model gives other tokens."""
    if getattr(config, "topk_method", None) == "noaux_tc" and None in (
        config.n_group,
        config.topk_group,
    ):
        raise LoadError(
            "the GGUF names no expert groups. Copy them from the original model's config.json: "
            """--hf-overrides '{"n_group": ..., "topk_group": ...}'."""
        )
