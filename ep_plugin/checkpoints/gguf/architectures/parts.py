"""The keys and the tensors of the parts that several architectures have."""

from typing import Any

from ep_plugin.checkpoints.gguf.architectures.table import Key, Qkv, Routed, Tensors, renamed, under
from ep_plugin.checkpoints.gguf.errors import OVERRIDES, FileError, brief
from ep_plugin.checkpoints.gguf.keys import POSITIVE, SIZE, Keys, between

MAX_POSITIONS = 1 << 24  # an engine tabulates RoPE for each
BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}  # YaRN's defaults
INDEXER_KEYS = {
    "index_n_heads": Key("attention.indexer.head_count"),
    "index_head_dim": Key("attention.indexer.key_length"),
    "index_topk": Key("attention.indexer.top_k"),
}


def rope(keys: Keys) -> dict[str, Any]:
    """The rope_parameters. YaRN's betas are None where the file has none."""
    theta = keys.get("rope.freq_base", between(2.0, 1e30), 10000.0)
    kind = keys.get("rope.scaling.type", str, None)
    if kind is None and keys.get("rope.scaling.factor", float, 0.0) not in (0, 1):
        raise keys.wrong("rope.scaling.type", "is missing, though it has a factor")
    if kind in (None, "none"):
        return {"rope_type": "default", "rope_theta": theta}
    if kind != "yarn":
        raise keys.wrong("rope.scaling.type", f"is {brief(kind)}, and only yarn is supported")
    original = keys.get("rope.scaling.original_context_length", between(1, MAX_POSITIONS))
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": keys.get("rope.scaling.factor", between(1.0, MAX_POSITIONS / original)),
        "original_max_position_embeddings": original,
        **{name: keys.get(f"rope.scaling.yarn_{name}", POSITIVE, None) for name in BETAS},
    }


def gqa_config(keys: Keys, config: dict[str, Any], partial_rope: bool = False) -> dict[str, Any]:
    """Of an attention whose heads share keys and values in groups."""
    heads = config["num_attention_heads"]
    kv_heads = keys.get("attention.head_count_kv", SIZE, heads)
    if heads % kv_heads:
        raise keys.wrong("attention.head_count_kv", f"is {kv_heads}, for {heads} heads")
    head_dim = keys.get("attention.key_length", SIZE, config["hidden_size"] // heads)
    turned = keys.get(
        "rope.dimension_count", between(2 if partial_rope else head_dim, head_dim), head_dim
    )
    # These models leave out the betas that they do not change, and so does the converter.
    parameters = {name: value for name, value in rope(keys).items() if value is not None}
    part = {"partial_rotary_factor": turned / head_dim} if partial_rope else {}
    return {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_parameters": parameters | part,
        **part,
    }


def gqa(config: Any, head_dim: int, qk_norm: bool = False, **qkv: bool) -> Tensors:
    heads, hidden = config.num_attention_heads, config.hidden_size
    return {
        "self_attn": Qkv(heads, config.num_key_value_heads, head_dim, hidden, **qkv),
        "self_attn.o_proj.weight": (hidden, heads * head_dim),
        **{f"self_attn.{name}_norm.weight": (head_dim,) for name in "qk" if qk_norm},
    }


def indexer_queries(config: Any) -> Tensors:
    """The side of a sparse attention's indexer that V3.2 and V4 share."""
    heads, width = config.index_n_heads, config.index_head_dim
    return {
        "wq_b.weight": renamed("indexer.attn_q_b.weight", heads * width, config.q_lora_rank),
        "weights_proj.weight": renamed("indexer.proj.weight", heads, config.hidden_size),
    }


def norms(config: Any) -> Tensors:
    return {
        f"{name}_layernorm.weight": (config.hidden_size,) for name in ("input", "post_attention")
    }


def mlp(inner: int, hidden: int) -> Tensors:
    return {
        "gate_proj.weight": (inner, hidden),
        "up_proj.weight": (inner, hidden),
        "down_proj.weight": (hidden, inner),
    }


def dense_then_moe(config: Any, index: int, biased: bool) -> Tensors:
    """DeepSeek's and GLM's: the first layers are dense, and the others may have shared experts."""
    hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    if index < config.first_k_dense_replace:
        return under("mlp", mlp(config.intermediate_size, hidden))
    tensors: Tensors = {"gate.weight": (count, hidden), "experts": Routed(count, inner, hidden)}
    if biased:
        tensors["gate.e_score_correction_bias"] = renamed("exp_probs_b.bias", count)
    if shared := config.n_shared_experts:
        tensors |= under("shared_experts", mlp(shared * inner, hidden))
    return under("mlp", tensors)


def check_groups(config: Any, architecture: str) -> None:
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
            f"of {groups} equal groups ({architecture}.expert_group_used_count and "
            f"{architecture}.expert_group_count). Copy those from the original model's "
            f"""config.json: {OVERRIDES} '{{"n_group": ..., "topk_group": ...}}'."""
        )
