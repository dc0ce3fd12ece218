"""A transformers configuration from the metadata of a deepseek2 GGUF.

A missing key gets a default only if llama.cpp's converter leaves it out for that value alone, or if
the tensors would show a wrong one.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.errors import CONFIG, OVERRIDES, FileError, brief
from ep_plugin.checkpoints.gguf.generation import token_id, vocabulary_size
from ep_plugin.checkpoints.gguf.keys import Keys, between

ARCHITECTURE = "deepseek2"
MAX_LAYERS = 512  # as in llama.cpp
MAX_POSITIONS = 1 << 24  # an engine tabulates RoPE for each

logger = logging.getLogger(__name__)

_FIX = f"Name the original model's configuration with {CONFIG}."
_SIZE, _POSITIVE = between(1), between(1e-30, 1e30)
_SCORING = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
# Any other value asks for arithmetic that DeepSeek's models do not have.
_NEUTRAL = {
    "attention.causal": True,
    "attention.temperature_scale": 0.0,
    "rope.scale_linear": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
}
# The values that a file may lack, with their keys. Older converters wrote no groups and no betas.
_MAY_LACK = {
    "routed_scaling_factor": "expert_weights_scale",
    "scoring_func": "expert_gating_func",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_SHAPE = ("num_hidden_layers", "hidden_size", "n_routed_experts", "vocab_size")
_PUBLISHED = {
    (27, 2048, 64, 102400): ("V2-Lite", {"n_group": 1, "topk_group": 1, **_BETAS}),
    (60, 5120, 160, 102400): ("V2", {"n_group": 8, "topk_group": 3, **_BETAS}),
    (61, 7168, 256, 129280): ("V3 and R1", {"n_group": 8, "topk_group": 4, **_BETAS}),
}


def check_architecture(checkpoint: Checkpoint) -> None:
    if (found := checkpoint.metadata.get("general.architecture")) != ARCHITECTURE:
        raise FileError(
            f"the GGUF's architecture is {brief(found)}, not {ARCHITECTURE}. Serve a DeepSeek V2, "
            "V3 or R1 model, or leave the ep_plugin flag out."
        )


def model_config(
    checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The content of a config.json. What the file lacks must be in `overrides`, which the engine
    applies."""
    metadata = checkpoint.metadata
    keys = Keys(metadata, ARCHITECTURE, _FIX)
    for key, neutral in _NEUTRAL.items():
        if (value := keys.get(key, type(neutral), neutral)) != neutral:
            raise FileError(
                f"the GGUF's {ARCHITECTURE}.{key} is {value}, so its attention is not DeepSeek's. "
                "Serve a DeepSeek V2, V3 or R1 model."
            )
    blocks = keys.get("block_count", between(1, MAX_LAYERS))
    layers = blocks - keys.get("nextn_predict_layers", between(0, blocks - 1), 0)
    has_bias = any("exp_probs_b" in name for name in checkpoint.tensors)
    routing = _routing(keys, has_bias)
    version = 2 if routing["scoring_func"] == "softmax" else 3
    config = {
        "architectures": [f"DeepseekV{version}ForCausalLM"],
        "model_type": f"deepseek_v{version}",
        "dtype": "bfloat16",
        "vocab_size": vocabulary_size(metadata),
        "bos_token_id": token_id(metadata, "bos"),
        "eos_token_id": token_id(metadata, "eos"),
        "tie_word_embeddings": False,
        "max_position_embeddings": keys.get("context_length", between(1, MAX_POSITIONS)),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": keys.get("leading_dense_block_count", between(0, layers - 1), 0),
        "hidden_size": keys.get("embedding_length", _SIZE),
        "intermediate_size": keys.get("feed_forward_length", _SIZE),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", _SIZE),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", between(1e-30, 1.0)),
        "rope_parameters": _rope(keys),
        **_attention(keys),
        **routing,
    }
    if version == 2 and config["hidden_size"] % config["num_attention_heads"]:
        raise keys.wrong("attention.head_count", "does not divide its embedding_length")
    overrides = overrides or {}
    _fill_gaps(config, overrides)
    unbiased = "greedy" if {**config, **overrides}["n_group"] == 1 else "group_limited_greedy"
    return config | {"topk_method": "noaux_tc" if has_bias else unbiased}


def _attention(keys: Keys) -> dict[str, Any]:
    """Files with a split attn_kv_b describe MLA as one wide head, and keep the true head sizes
    under *_mla. Older files have them under the plain names."""
    key_dim, value_dim = (
        keys.get(f"attention.{name}_mla", between(0), 0) or keys.get(f"attention.{name}", _SIZE)
        for name in ("key_length", "value_length")
    )
    rope_dim = keys.get("rope.dimension_count", between(1, key_dim - 1))
    heads = keys.get("attention.head_count", _SIZE)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": keys.get("attention.q_lora_rank", between(0), 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank", _SIZE),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
    }


def _rope(keys: Keys) -> dict[str, Any]:
    theta = keys.get("rope.freq_base", between(2.0, 1e30), 10000.0)
    kind = keys.get("rope.scaling.type", str, None)
    if kind is None and keys.get("rope.scaling.factor", float, 0.0) not in (0, 1):
        raise keys.wrong("rope.scaling.type", "is missing, though it has a factor")
    if kind in (None, "none"):
        return {"rope_type": "default", "rope_theta": theta}
    if kind != "yarn":
        raise keys.wrong("rope.scaling.type", f"is {brief(kind)}, where DeepSeek's is yarn")
    original = keys.get("rope.scaling.original_context_length", between(1, MAX_POSITIONS))
    # The file has a tenth of mscale_all_dim. The format has no mscale, and takes it to be the same.
    all_dim = round(10 * keys.get("rope.scaling.yarn_log_multiplier", between(0.0, 10.0), 0.0), 6)
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": keys.get("rope.scaling.factor", between(1.0, MAX_POSITIONS / original)),
        "original_max_position_embeddings": original,
        **{name: keys.get(_MAY_LACK[name], _POSITIVE, None) for name in _BETAS},
        "mscale": all_dim or 1.0,
        "mscale_all_dim": all_dim,
    }


def _routing(keys: Keys, has_bias: bool) -> dict[str, Any]:
    gating = keys.get("expert_gating_func", int, 0)
    if gating and gating not in _SCORING:
        raise keys.wrong("expert_gating_func", f"is {gating}, neither softmax (1) nor sigmoid (2)")
    if has_bias and gating == ExpertGatingFuncType.SOFTMAX:
        raise keys.wrong("expert_gating_func", "is softmax, which has no routing bias in DeepSeek")
    experts = keys.get("expert_count", _SIZE)
    groups = keys.get("expert_group_count", between(0, experts), None)
    if groups in (0, 1):
        groups = chosen = 1
    else:
        chosen = keys.get("expert_group_used_count", between(1, groups or experts), None)
    return {
        "n_routed_experts": experts,
        "n_shared_experts": keys.get("expert_shared_count", between(0), 0),
        "num_experts_per_tok": keys.get("expert_used_count", between(1, experts)),
        "n_group": groups,
        "topk_group": chosen,
        # Only V2's router has no bias, and its files are older than the key.
        "scoring_func": _SCORING.get(gating, None if has_bias else "softmax"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        # To llama.cpp, zero means that there is no value.
        "routed_scaling_factor": keys.get("expert_weights_scale", between(0.0), 0.0) or None,
    }


def _fill_gaps(config: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Leaves none of the values that the file lacks as None, or asks for them all."""
    rope = config["rope_parameters"]
    model, published = _PUBLISHED.get(tuple(config[name] for name in _SHAPE), ("", {}))
    taken, lacking = [], []
    for name in _MAY_LACK:
        values, override = (rope, "rope_parameters") if name in _BETAS else (config, name)
        if name not in values or values[name] is not None:
            continue
        if override in overrides:
            del values[name]
        elif name in published:
            values[name] = published[name]
            taken.append(f"{name} {published[name]}")
        else:
            lacking.append(name)
    if lacking:
        wanted = {name: None for name in lacking if name not in _BETAS}
        if None in rope.values():  # an override replaces the whole of it
            wanted["rope_parameters"] = rope
        raise FileError(
            f"the GGUF has no {' or '.join(f'{ARCHITECTURE}.{_MAY_LACK[n]}' for n in lacking)}, "
            "and a guess could change the model's answers. Name the original model's "
            f"configuration with {CONFIG}, or copy from its config.json: "
            f"{OVERRIDES} '{json.dumps(wanted).replace('null', '...')}'."
        )
    if taken:
        logger.info(
            "ep-plugin: the GGUF has the shape of DeepSeek %s, whose values stand in for those "
            "that it lacks: %s.",
            model,
            ", ".join(taken),
        )


def check_groups(config: Any) -> None:
    """Of the final configuration, whether the file or the user gave its values."""
    experts, groups, chosen = config.n_routed_experts, config.n_group, config.topk_group
    least = 2 if getattr(config, "topk_method", None) == "noaux_tc" else 1  # rate a group
    if not (
        groups
        and chosen
        and 1 <= chosen <= groups <= experts // least
        and experts % groups == 0
        and config.num_experts_per_tok <= chosen * experts // groups
    ):
        raise FileError(
            f"a token cannot take {config.num_experts_per_tok} of {experts} experts from {chosen} "
            f"of {groups} equal groups ({ARCHITECTURE}.expert_group_used_count and "
            f"{ARCHITECTURE}.expert_group_count). Copy those from the original model's "
            f"""config.json: {OVERRIDES} '{{"n_group": ..., "topk_group": ...}}'."""
        )
