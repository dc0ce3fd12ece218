"""Tiny GGUF files of DeepSeek V3.2 and V4, with the names and keys of llama.cpp's converter.

It shares no code with the plugin. The gguf package quantizes, as conda-forge's llama.cpp is older
than these architectures.
"""

import json

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from integration.demo import tiny_model, tiny_v4
from integration.demo.tiny_model import WEIGHTS
from integration.demo.tiny_v4 import EXPERTS, HIDDEN, INNER, TOPK, VOCABULARY
from support import gguf_files

# vLLM's kernels take no other heads, and no smaller top-k.
INDEXER = dict(index_n_heads=64, index_head_dim=128, index_topk=512)
_INDEXER_KEYS = {
    "attention.indexer.head_count": 64,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 512,
}
_RANK, _HEADS, _HEAD, _GROUPS = 256, 16, 512, 2
V4 = tiny_v4.CONFIG | INDEXER | dict(
    num_hidden_layers=3, compress_ratios=[0, 4, 128, 0], max_position_embeddings=4096,
    hc_sinkhorn_iters=15, hc_eps=2e-6, rms_norm_eps=1e-5, swiglu_limit=2.0, sliding_window=128,
    rope_scaling=tiny_v4.CONFIG["rope_scaling"] | {"factor": 8},
)  # fmt: skip
_V4_KEYS = {
    "block_count": 3, "context_length": 4096, "embedding_length": HIDDEN,
    "attention.head_count": _HEADS, "attention.head_count_kv": 1, "attention.q_lora_rank": _RANK,
    "attention.key_length": _HEAD, "attention.value_length": _HEAD,
    "attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 128,
    "attention.output_group_count": _GROUPS, "attention.output_lora_rank": _RANK,
    "attention.compress_ratios": V4["compress_ratios"],
    "attention.compress_rope_freq_base": 160000.0, **_INDEXER_KEYS,
    "rope.dimension_count": 64, "rope.freq_base": 10000.0, "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 512,
    "rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0,
    "expert_count": EXPERTS, "expert_used_count": TOPK, "expert_shared_count": 1,
    "expert_feed_forward_length": INNER, "expert_gating_func": 4, "expert_weights_scale": 1.5,
    "expert_weights_norm": True, "swiglu_clamp_exp": [2.0] * 3, "swiglu_clamp_shexp": [2.0] * 3,
    "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 15,
    "hyper_connection.epsilon": 2e-6, "hash_layer_count": 1,
}  # fmt: skip
# The first type whose pattern is in a matrix's name.
_TYPES = {
    "gate_inp": Type.F32, "hc_": Type.F32, "_ape": Type.F16, "compressor_kv": Type.BF16,
    "1.ffn_down_exps": Type.Q5_0, "2.ffn_up_exps": Type.MXFP4, "2.ffn_gate_exps": Type.MXFP4,
    "2.ffn_down_exps": Type.MXFP4, "_exps": Type.Q4_0, "": Type.Q8_0,
}  # fmt: skip


def _random(name, *shape):
    if "attn_compressor_norm" in name:  # or the sliding window would hide the compressed entries
        return 2.5 + 0.2 * torch.randn(shape)
    if len(shape) == 1:
        return 0.2 * torch.randn(shape) + (name.endswith(("norm.weight", "scale.weight")))
    return torch.randn(shape) * (1 if "_ape" in name or "embd" in name else shape[-1] ** -0.5)


def _quantized(name, values):
    kind = next(kind for part, kind in _TYPES.items() if part in name)
    kind = Type.F32 if values.ndim == 1 else kind
    return gguf.quantize(values, kind), kind


def _exact(stored):
    return torch.tensor(gguf.dequantize(*stored))


def _indexer(prefix):
    """Like all that follow, it yields the original's name, the file's, and the shape."""
    yield f"{prefix}.wq_b.weight", "indexer.attn_q_b.weight", 64 * 128, _RANK
    yield f"{prefix}.weights_proj.weight", "indexer.proj.weight", 64, HIDDEN


def _compressor(prefix, stored, ratio, size):
    rows = size * (2 if ratio == 4 else 1)
    yield f"{prefix}.compressor.wkv.weight", f"{stored}_compressor_kv.weight", rows, HIDDEN
    yield f"{prefix}.compressor.wgate.weight", f"{stored}_compressor_gate.weight", rows, HIDDEN
    yield f"{prefix}.compressor.ape", f"{stored}_compressor_ape.weight", ratio, rows
    yield f"{prefix}.compressor.norm.weight", f"{stored}_compressor_norm.weight", size


def _mixer(name, stored, rows, scales):
    yield f"{name}_fn", f"{stored}_fn.weight", rows, 4 * HIDDEN
    yield f"{name}_base", f"{stored}_base.weight", rows
    yield f"{name}_scale", f"{stored}_scale.weight", scales


def _v4_layer(index, ratio):
    for part in ("attn", "ffn"):
        yield f"{part}_norm.weight", f"{part}_norm.weight", HIDDEN
        yield from _mixer(f"hc_{part}", f"hc_{part}", 24, 3)
    yield "attn.attn_sink", "attn_sinks.weight", _HEADS
    yield "attn.wq_a.weight", "attn_q_a.weight", _RANK, HIDDEN
    yield "attn.q_norm.weight", "attn_q_a_norm.weight", _RANK
    yield "attn.wq_b.weight", "attn_q_b.weight", _HEADS * _HEAD, _RANK
    yield "attn.wkv.weight", "attn_kv.weight", _HEAD, HIDDEN
    yield "attn.kv_norm.weight", "attn_kv_a_norm.weight", _HEAD
    yield "attn.wo_a.weight", "attn_output_a.weight", _GROUPS * _RANK, _HEADS * _HEAD // _GROUPS
    yield "attn.wo_b.weight", "attn_output_b.weight", HIDDEN, _GROUPS * _RANK
    if ratio:
        yield from _compressor("attn", "attn", ratio, _HEAD)
    if ratio == 4:
        yield from _indexer("attn.indexer")
        yield from _compressor("attn.indexer", "indexer", ratio, 128)
    yield "ffn.gate.weight", "ffn_gate_inp.weight", EXPERTS, HIDDEN
    if index:
        yield "ffn.gate.bias", "exp_probs_b.bias", EXPERTS
    for name, role in {"w1": "gate", "w2": "down", "w3": "up"}.items():
        shape = (HIDDEN, INNER) if role == "down" else (INNER, HIDDEN)
        yield f"ffn.shared_experts.{name}.weight", f"ffn_{role}_shexp.weight", *shape
        yield f"ffn.experts.{{}}.{name}.weight", f"ffn_{role}_exps.weight", EXPERTS, *shape


def _v4_tensors():
    yield "embed.weight", "token_embd.weight", VOCABULARY, HIDDEN
    yield "head.weight", "output.weight", VOCABULARY, HIDDEN
    yield "norm.weight", "output_norm.weight", HIDDEN
    yield from _mixer("hc_head", "output_hc", 4, 1)
    for index, ratio in enumerate(V4["compress_ratios"][:3]):
        for name, stored, *shape in _v4_layer(index, ratio):
            yield f"layers.{index}.{name}", f"blk.{index}.{stored}", *shape


def _v32_indexers():
    for index in range(tiny_model.NUM_LAYERS):
        for name, stored, *shape in (
            *_indexer("indexer"),
            ("indexer.wk.weight", "indexer.attn_k.weight", 128, HIDDEN),
            ("indexer.k_norm.weight", "indexer.k_norm.weight", 128),
            ("indexer.k_norm.bias", "indexer.k_norm.bias", 128),
        ):
            yield f"model.layers.{index}.self_attn.{name}", f"blk.{index}.{stored}", *shape


def _draw(entries):
    """The file's tensors, and their values under the original's names."""
    torch.manual_seed(0)
    tensors, exact = {}, {}
    for name, stored, *shape in entries:
        tensors[stored] = _quantized(stored, _random(stored, *shape).numpy())
        values = _exact(tensors[stored])
        each = values if "{}" in name else [values]
        exact |= {name.format(expert): weight.clone() for expert, weight in enumerate(each)}
    return tensors, exact


def _save(folder, tensors, config):
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _make_v4(folder):
    tensors, exact = _draw(_v4_tensors())
    exact["layers.0.ffn.gate.tid2eid"] = ids = torch.randint(EXPERTS, (VOCABULARY, TOPK))
    tensors["blk.0.ffn_gate_tid2eid.weight"] = ids.int().numpy()
    tiny_model.write_tokenizer(folder / "dequantized")
    _save(folder / "dequantized", exact, V4)
    metadata = {f"deepseek4.{key}": value for key, value in _V4_KEYS.items()}
    metadata |= gguf_files.tokenizer_metadata(folder / "dequantized")
    metadata |= {"tokenizer.ggml.pre": "joyai-llm", "tokenizer.ggml.add_bos_token": False}
    gguf_files.write(folder / "model.gguf", metadata, tensors, "deepseek4")


def _make_v32(folder):
    source, dequantized = folder / "source", folder / "dequantized"
    tiny_model.write_v3(source, n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=3)
    gguf_files.vary_vectors(source)
    metadata, tensors = gguf_files.convert(source)
    metadata = {key.replace("deepseek2.", "deepseek32."): value for key, value in metadata.items()}
    metadata |= {f"deepseek32.{key}": value for key, value in _INDEXER_KEYS.items()}
    indexers, exact = _draw(_v32_indexers())
    tensors = {name: _quantized(name, values) for name, values in tensors.items()} | indexers
    gguf_files.write(folder / "model.gguf", metadata, tensors, "deepseek32")
    gguf_files.write_dequantized(folder / "model.gguf", source, dequantized)
    config = json.loads((source / "config.json").read_text()) | INDEXER
    config |= {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    _save(dequantized, load_file(dequantized / WEIGHTS) | exact, config)


TINY = {"deepseek32": _make_v32, "deepseek4": _make_v4}


def make(architecture, folder):
    """Fills `folder` with model.gguf and dequantized/."""
    TINY[architecture](folder)
