"""DeepSeek V4 Flash and Pro.

A weight has the name of its module where a layer may keep it in blocks, so with "model." in front
and with down_proj for w2. vLLM takes those as well as the original checkpoint's.
"""

from typing import Any

from ep_plugin.checkpoints.gguf.architectures import parts
from ep_plugin.checkpoints.gguf.architectures.table import (
    Architecture,
    ExpertIds,
    Key,
    Routed,
    Source,
    Tensors,
    renamed,
    under,
)
from ep_plugin.checkpoints.gguf.keys import POSITIVE, SIZE, Keys, between

_INDEXED = "compressed_sparse_attention"
# By the number of tokens that one compressed entry stands for.
_LAYER_TYPES = {0: "sliding_attention", 4: _INDEXED, 128: "heavily_compressed_attention"}
_SQRT_SOFTPLUS = 4  # a gating function that the gguf package has no name for


def _derive(source: Source, config: dict[str, Any]) -> dict[str, Any]:
    keys, layers = source.keys, config["num_hidden_layers"]
    if not any(".nextn." in name for name in source.tensors):  # some files only announce that layer
        layers = keys.get("block_count", SIZE)
    ratios = keys.get("attention.compress_ratios", list[int])[:layers]
    if len(ratios) < layers or not _LAYER_TYPES.keys() >= set(ratios):
        raise keys.wrong("attention.compress_ratios", f"is not 0, 4 or 128 for {layers} layers")
    if config["num_attention_heads"] % config["o_groups"]:
        raise keys.wrong("attention.output_group_count", "does not divide its heads")
    hashed = keys.get("hash_layer_count", between(0, layers))
    rope = {name: value for name, value in parts.rope(keys).items() if value is not None}
    return {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": 1,
        "layer_types": [_LAYER_TYPES[ratio] for ratio in ratios],
        "compress_rates": {kind: ratio for ratio, kind in _LAYER_TYPES.items() if ratio},
        "mlp_layer_types": ["hash_moe"] * hashed + ["moe"] * (layers - hashed),
        "qk_rope_head_dim": keys.get("rope.dimension_count", between(2, config["head_dim"])),
        "rope_theta": rope.pop("rope_theta"),
        "rope_parameters": rope,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": _swiglu_limit(keys),
    }


def _swiglu_limit(keys: Keys) -> float:
    """The format has one for each layer's routed and shared experts, and the model one for all."""
    routed = keys.get("swiglu_clamp_exp", list[POSITIVE])
    limits: set[float] = {*routed, *keys.get("swiglu_clamp_shexp", list[POSITIVE], routed)}
    if len(limits) != 1:
        raise keys.wrong("swiglu_clamp_exp", "and swiglu_clamp_shexp do not have one value")
    return limits.pop()


def _mixer(config: Any, name: str, stored: str, rows: int, scales: int) -> Tensors:
    """Of the residual streams."""
    return {
        f"{name}_fn": renamed(f"{stored}_fn.weight", rows, config.hc_mult * config.hidden_size),
        f"{name}_base": renamed(f"{stored}_base.weight", rows),
        f"{name}_scale": renamed(f"{stored}_scale.weight", scales),
    }


def _compressor(config: Any, kind: str, owner: str, width: int) -> Tensors:
    stored, ratio = f"{owner}_compressor", config.compress_rates[kind]
    rows = 2 * width if kind == _INDEXED else width  # there, each entry overlaps the one before
    return {
        "compressor.wkv.weight": renamed(f"{stored}_kv.weight", rows, config.hidden_size),
        "compressor.wgate.weight": renamed(f"{stored}_gate.weight", rows, config.hidden_size),
        "compressor.ape": renamed(f"{stored}_ape.weight", ratio, rows),
        "compressor.norm.weight": renamed(f"{stored}_norm.weight", width),
    }


def _attention(config: Any, kind: str) -> Tensors:
    hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
    rank, grouped = config.q_lora_rank, config.o_groups * config.o_lora_rank
    tensors: Tensors = {
        "attn_sink": renamed("attn_sinks.weight", heads),
        "wq_a.weight": renamed("attn_q_a.weight", rank, hidden),
        "q_norm.weight": renamed("attn_q_a_norm.weight", rank),
        "wq_b.weight": renamed("attn_q_b.weight", heads * width, rank),
        "wkv.weight": renamed("attn_kv.weight", width, hidden),
        "kv_norm.weight": renamed("attn_kv_a_norm.weight", width),
        "wo_a.weight": renamed("attn_output_a.weight", grouped, heads * width // config.o_groups),
        "wo_b.weight": renamed("attn_output_b.weight", hidden, grouped),
    }
    if kind != _LAYER_TYPES[0]:
        tensors |= _compressor(config, kind, "attn", width)
    if kind == _INDEXED:
        keys = _compressor(config, kind, "indexer", config.index_head_dim)
        tensors |= under("indexer", parts.indexer_queries(config) | keys)
    return tensors


def _moe(config: Any, kind: str) -> Tensors:
    hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    shared = config.n_shared_experts * inner
    tensors: Tensors = {
        "gate.weight": renamed("ffn_gate_inp.weight", count, hidden),
        "experts": Routed(count, inner, hidden),
        "shared_experts.w1.weight": renamed("ffn_gate_shexp.weight", shared, hidden),
        "shared_experts.w3.weight": renamed("ffn_up_shexp.weight", shared, hidden),
        "shared_experts.down_proj.weight": renamed("ffn_down_shexp.weight", hidden, shared),
    }
    if kind == "hash_moe":
        shape = config.vocab_size, config.num_experts_per_tok
        return tensors | {"gate.tid2eid": ExpertIds("ffn_gate_tid2eid.weight", shape, count)}
    return tensors | {"gate.bias": renamed("exp_probs_b.bias", count)}


def _layer(config: Any, index: int) -> Tensors:
    mixes = (2 + config.hc_mult) * config.hc_mult
    tensors = under("attn", _attention(config, config.layer_types[index]))
    tensors |= under("ffn", _moe(config, config.mlp_layer_types[index]))
    for part in ("attn", "ffn"):
        tensors[f"{part}_norm.weight"] = renamed(f"{part}_norm.weight", config.hidden_size)
        tensors |= _mixer(config, f"hc_{part}", f"hc_{part}", mixes, 3)
    return tensors


def _ends(config: Any) -> Tensors:
    table = config.vocab_size, config.hidden_size
    return {
        "model.embed_tokens.weight": renamed("token_embd.weight", *table),
        "model.norm.weight": renamed("output_norm.weight", config.hidden_size),
        "head.weight": renamed("output.weight", *table),
        **_mixer(config, "model.hc_head", "output_hc", config.hc_mult, 1),
    }


DEEPSEEK4 = Architecture(
    name="deepseek4",
    classes={"DeepseekV4ForCausalLM": ("deepseek_v4",)},
    keys={
        "head_dim": Key("attention.key_length"),
        "q_lora_rank": Key("attention.q_lora_rank"),
        "o_lora_rank": Key("attention.output_lora_rank"),
        "o_groups": Key("attention.output_group_count"),
        "sliding_window": Key("attention.sliding_window"),
        "compress_rope_theta": Key("attention.compress_rope_freq_base", between(2.0, 1e30)),
        **parts.INDEXER_KEYS,
        "hc_mult": Key("hyper_connection.count"),
        "hc_sinkhorn_iters": Key("hyper_connection.sinkhorn_iterations", between(1, 1000)),
        "hc_eps": Key("hyper_connection.epsilon", between(1e-30, 1.0)),
        "moe_intermediate_size": Key("expert_feed_forward_length"),
        "n_routed_experts": Key("expert_count"),
        "n_shared_experts": Key("expert_shared_count"),
        "routed_scaling_factor": Key("expert_weights_scale", POSITIVE),
        "norm_topk_prob": Key("expert_weights_norm", bool),
    },
    derive=_derive,
    layer=_layer,
    ends=_ends,
    neutral={"expert_gating_func": _SQRT_SOFTPLUS},
)
