"""DeepSeek V2, V3 and R1, and the models that share their architecture, such as Kimi K2."""

import json
import logging
from typing import Any

from gguf import ExpertGatingFuncType

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.table import (
    Architecture,
    Key,
    KvB,
    Source,
    Tensors,
    ends,
    under,
)
from ep_plugin.checkpoints.gguf.errors import CONFIG, OVERRIDES, FileError
from ep_plugin.checkpoints.gguf.keys import SIZE, Keys, between

logger = logging.getLogger(__name__)

_SCORING = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
# The values that a file may lack, with their keys. Older converters wrote no groups and no betas.
_MAY_LACK = {
    "routed_scaling_factor": "expert_weights_scale",
    "scoring_func": "expert_gating_func",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SHAPE = ("num_hidden_layers", "hidden_size", "n_routed_experts", "vocab_size")
_PUBLISHED = {
    (27, 2048, 64, 102400): ("DeepSeek V2-Lite", {"n_group": 1, "topk_group": 1, **parts.BETAS}),
    (60, 5120, 160, 102400): ("DeepSeek V2", {"n_group": 8, "topk_group": 3, **parts.BETAS}),
    (61, 7168, 256, 129280): ("DeepSeek V3 and R1", {"n_group": 8, "topk_group": 4, **parts.BETAS}),
    # K2.5 has this shape and another beta_fast, but it came out after the converter had the key.
    (61, 7168, 384, 163840): (
        "Kimi K2",
        {"n_group": 1, "topk_group": 1, "beta_fast": 1.0, "beta_slow": 1.0},
    ),
}


def _derive(source: Source, given: dict[str, Any]) -> dict[str, Any]:
    keys, dense = source.keys, between(0, given["num_hidden_layers"] - 1)
    has_bias = any("exp_probs_b" in name for name in source.tensors)
    routing = _routing(keys, given["n_routed_experts"], has_bias)
    version = 2 if routing["scoring_func"] == "softmax" else 3
    # vLLM tells from the type that tool calls need the ids of Kimi's chat format.
    is_kimi = version == 3 and source.tokenizer == "kimi-k2"
    config: dict[str, Any] = given | {
        "architectures": [f"DeepseekV{version}ForCausalLM"],
        "model_type": "kimi_k2" if is_kimi else f"deepseek_v{version}",
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": keys.get("leading_dense_block_count", dense, 0),
        "rope_parameters": _rope(keys),
        **_attention(keys, given["num_attention_heads"]),
        **routing,
    }
    if version == 2 and config["hidden_size"] % config["num_attention_heads"]:
        raise keys.wrong("attention.head_count", "does not divide its embedding_length")
    _fill_gaps(source, config)
    groups = {**config, **source.overrides}["n_group"]
    unbiased = "greedy" if groups == 1 else "group_limited_greedy"
    return config | {"topk_method": "noaux_tc" if has_bias else unbiased}


def _attention(keys: Keys, heads: int) -> dict[str, Any]:
    """Files with a split attn_kv_b describe MLA as one wide head, and keep the true head sizes
    under *_mla. Older files have them under the plain names."""
    key_dim, value_dim = (
        keys.get(f"attention.{name}_mla", between(0), 0) or keys.get(f"attention.{name}", SIZE)
        for name in ("key_length", "value_length")
    )
    rope_dim = keys.get("rope.dimension_count", between(1, key_dim - 1))
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": keys.get("attention.q_lora_rank", between(0), 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank", SIZE),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
    }


def _rope(keys: Keys) -> dict[str, Any]:
    rope = parts.rope(keys)
    if rope["rope_type"] != "yarn":
        return rope
    # The file has a tenth of mscale_all_dim. The format has no mscale, and takes it to be the same.
    all_dim = round(10 * keys.get("rope.scaling.yarn_log_multiplier", between(0.0, 10.0), 0.0), 6)
    return rope | {"mscale": all_dim or 1.0, "mscale_all_dim": all_dim}


def _routing(keys: Keys, experts: int, has_bias: bool) -> dict[str, Any]:
    gating = keys.get("expert_gating_func", int, 0)
    if gating and gating not in _SCORING:
        raise keys.wrong("expert_gating_func", f"is {gating}, neither softmax (1) nor sigmoid (2)")
    if has_bias and gating == ExpertGatingFuncType.SOFTMAX:
        raise keys.wrong("expert_gating_func", "is softmax, which has no routing bias in DeepSeek")
    groups = keys.get("expert_group_count", between(0, experts), None)
    if groups in (0, 1):
        groups = chosen = 1
    else:
        chosen = keys.get("expert_group_used_count", between(1, groups or experts), None)
    return {
        "n_group": groups,
        "topk_group": chosen,
        # Only V2's router has no bias, and its files are older than the key.
        "scoring_func": _SCORING.get(gating, None if has_bias else "softmax"),
        # To llama.cpp, zero means that there is no value.
        "routed_scaling_factor": keys.get("expert_weights_scale", between(0.0), 0.0) or None,
    }


def _fill_gaps(source: Source, config: dict[str, Any]) -> None:
    """Leaves none of the values that the file lacks as None, or asks for them all."""
    rope = config["rope_parameters"]
    model, published = _PUBLISHED.get(tuple(config[name] for name in _SHAPE), ("", {}))
    taken, lacking = [], []
    for name in _MAY_LACK:
        values, override = (rope, "rope_parameters") if name in parts.BETAS else (config, name)
        if name not in values or values[name] is not None:
            continue
        if override in source.overrides:
            del values[name]
        elif name in published:
            values[name] = published[name]
            taken.append(f"{name} {published[name]}")
        else:
            lacking.append(name)
    if lacking:
        wanted = {name: None for name in lacking if name not in parts.BETAS}
        if None in rope.values():  # an override replaces the whole of it
            wanted["rope_parameters"] = rope
        raise FileError(
            f"the GGUF has no {' or '.join(source.keys.full(_MAY_LACK[n]) for n in lacking)}, "
            "and a guess could change the model's answers. Name the original model's "
            f"configuration with {CONFIG}, or copy from its config.json: "
            f"{OVERRIDES} '{json.dumps(wanted).replace('null', '...')}'."
        )
    if taken:
        logger.info(
            "ep-plugin: the GGUF has the shape of %s, whose values stand in for those "
            "that it lacks: %s.",
            model,
            ", ".join(taken),
        )


def _mla(config: Any) -> Tensors:
    hidden, heads = config.hidden_size, config.num_attention_heads
    q_rank, rank = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    tensors: Tensors = {
        "kv_a_proj_with_mqa.weight": (rank + rope, hidden),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": KvB(heads, nope, value, rank),
        "o_proj.weight": (hidden, heads * value),
    }
    if q_rank is None:
        return tensors | {"q_proj.weight": (heads * (nope + rope), hidden)}
    return tensors | {
        "q_a_proj.weight": (q_rank, hidden),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (heads * (nope + rope), q_rank),
    }


def _layer(config: Any, index: int) -> Tensors:
    biased = getattr(config, "topk_method", None) == "noaux_tc"
    return {
        **parts.norms(config),
        **under("self_attn", _mla(config)),
        **parts.dense_then_moe(config, index, biased),
    }


def _ends(config: Any) -> Tensors:
    """None of these models ties its output to its embedding."""
    return ends(config) | {"lm_head.weight": (config.vocab_size, config.hidden_size)}


DEEPSEEK2 = Architecture(
    name="deepseek2",
    classes={
        "DeepseekV3ForCausalLM": ("deepseek_v3", "kimi_k2"),
        "DeepseekV2ForCausalLM": ("deepseek_v2",),
        "Glm4MoeLiteForCausalLM": ("glm4_moe_lite",),
    },
    keys={
        "intermediate_size": Key("feed_forward_length"),
        "moe_intermediate_size": Key("expert_feed_forward_length"),
        "n_routed_experts": Key("expert_count"),
        "n_shared_experts": Key("expert_shared_count", between(0), 0),
        "norm_topk_prob": Key("expert_weights_norm", bool, False),
    },
    derive=_derive,
    layer=_layer,
    ends=_ends,
    check=parts.check_groups,
)
