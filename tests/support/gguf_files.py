"""Converts a tiny DeepSeek to GGUF as llama.cpp's converter lays it out, and back.

It shares no code with the plugin: tensor names come from the gguf package's own table.
"""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from integration.demo import tiny_model
from integration.demo.tiny_model import WEIGHTS
from support import llama_cpp

SMALL = dict(
    hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=4,
    moe_intermediate_size=512, n_routed_experts=5, num_experts_per_tok=2, n_group=1, topk_group=1,
)  # fmt: skip


def stored_name(name):
    name = re.sub(r"experts\.\d+\.", "experts.", name).replace("correction_bias", "correction.bias")
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, tiny_model.NUM_LAYERS)
    return table.get_name(name, try_suffixes=(".weight", ".bias"))


def convert(folder, split_kv_b=True):
    """The metadata and the FP32 tensors."""
    config = json.loads((folder / "config.json").read_text())
    source = load_file(folder / WEIGHTS)
    tensors = {}
    for name, tensor in source.items():
        if ".experts." in name:
            if ".experts.0." in name:
                experts = range(config["n_routed_experts"])
                each = [name.replace("experts.0.", f"experts.{e}.") for e in experts]
                tensors[stored_name(name)] = torch.stack([source[expert] for expert in each])
        elif "kv_b_proj" in name and split_kv_b:
            by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
            keys, values = by_head.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
            tensors[stored_name(name.replace("kv_b", "k_b"))] = keys.transpose(1, 2)
            tensors[stored_name(name.replace("kv_b", "v_b"))] = values
        else:
            tensors[stored_name(name)] = tensor
    arrays = {name: tensor.float().contiguous().numpy() for name, tensor in tensors.items()}
    return _model_metadata(config, split_kv_b) | tokenizer_metadata(folder), arrays


def _model_metadata(config, split_kv_b):
    rope, rope_dim, rank = (
        config["rope_parameters"],
        config["qk_rope_head_dim"],
        config["kv_lora_rank"],
    )
    key_dim, value_dim = config["qk_nope_head_dim"] + rope_dim, config["v_head_dim"]
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "leading_dense_block_count": config["first_k_dense_replace"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        # The converter leaves a zero out, which llama.cpp accepts only at V2-Lite's real depth.
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "attention.kv_lora_rank": rank,
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_weights_scale": float(config["routed_scaling_factor"]),
        "rope.dimension_count": rope_dim,
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
    }
    if config["norm_topk_prob"]:
        keys["expert_weights_norm"] = True
    if split_kv_b:
        keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + rope_dim,
            "attention.value_length": rank,
            "attention.key_length_mla": key_dim,
            "attention.value_length_mla": value_dim,
            "expert_gating_func": {"softmax": 1, "sigmoid": 2}[config["scoring_func"]],
            "expert_group_count": config["n_group"],
            "expert_group_used_count": config["topk_group"],
            "rope.scaling.yarn_beta_fast": rope["beta_fast"],
            "rope.scaling.yarn_beta_slow": rope["beta_slow"],
        }
    else:  # as it was written when V2 came out
        keys |= {
            "attention.head_count_kv": config["num_attention_heads"],
            "attention.key_length": key_dim,
            "attention.value_length": value_dim,
        }
    return {f"deepseek2.{key}": value for key, value in keys.items()}


def tokenizer_metadata(folder):
    """The tiny models' bytes. llama.cpp insists on a merge, so their last byte gives way to one."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    tokens[255] = "!!"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "deepseek-v3",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
        "tokenizer.ggml.merges": ["! !"],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.ggml.add_bos_token": True,
    }


def what_old_files_lack(source):
    """As --hf-overrides takes it."""
    config = json.loads((source / "config.json").read_text())
    return {name: config[name] for name in ("n_group", "topk_group", "rope_parameters")}


def write(path, metadata, tensors, architecture="deepseek2"):
    """A tensor is an array, or a pair of bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    add = {
        bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32,
        str: writer.add_string, list: writer.add_array,
    }  # fmt: skip
    for key, value in metadata.items():
        add[type(value)](key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """What write() takes."""
    reader = gguf.GGUFReader(path)
    ours = (reader.fields["general.architecture"].contents() + ".", "tokenizer.")
    metadata = {key: f.contents() for key, f in reader.fields.items() if key.startswith(ours)}
    return metadata, {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}


def change(source, target, keys=None, tensors=None, **arguments):
    """Writes a copy with these entries. None removes one."""
    merged = [old | (new or {}) for old, new in zip(read(source), (keys, tensors), strict=True)]
    kept = [{key: value for key, value in part.items() if value is not None} for part in merged]
    return write(target, *kept, **arguments)


def write_dequantized(path, source, folder):
    """`source` with the values that the gguf package reads in the file."""
    stored = {name: torch.from_numpy(gguf.dequantize(*t)) for name, t in read(path)[1].items()}
    tensors = {}
    for name in load_file(source / WEIGHTS):
        if expert := re.search(r"experts\.(\d+)\.", name):
            tensors[name] = stored[stored_name(name)][int(expert[1])].clone()
        elif stored_name(name) in stored:
            tensors[name] = stored[stored_name(name)]
        else:
            keys, values = (stored[stored_name(name.replace("kv_b", h))] for h in ("k_b", "v_b"))
            tensors[name] = torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def vary_vectors(folder):
    """Norms start as ones and the routing bias as zeros, which would hide a mix-up."""
    tensors, draw = load_file(folder / WEIGHTS), torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            tensor += (0.1 if "bias" in name else 0.2) * torch.randn(len(tensor), generator=draw)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def make(name, folder):
    """Fills `folder` with source/, f32.gguf, model.gguf (Q4_K_M) and dequantized/."""
    source, tensor_types = folder / "source", {}
    llama_cpp.need("llama-quantize")
    if name in ("v3", "small"):
        tiny_model.write_v3(source, **SMALL if name == "small" else {})
        # Beyond what Q4_K_M mixes by itself: gate unlike up, also in vLLM's fused layers.
        tensor_types = {
            "blk.1.ffn_up_exps": "q5_k", "blk.2.ffn_gate_exps": "q4_0",
            "blk.1.ffn_up_shexp": "q8_0", "blk.2.attn_kv_a_mqa": "q6_k",
        }  # fmt: skip
    elif name == "kimi-k2":
        rope = tiny_model.YARN | {"rope_theta": 50000.0, "beta_fast": 1.0}
        tiny_model.write_v3(source, **SMALL, rope_parameters=rope, routed_scaling_factor=2.827)
    else:
        rope = tiny_model.YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
        sizes = SMALL | {"moe_intermediate_size": 384} if name == "old" else {}
        tiny_model.write_v2_lite(source, rope_parameters=rope, **sizes)
    vary_vectors(source)
    metadata, tensors = convert(source, split_kv_b=name != "old")
    own = {"tokenizer.ggml.pre": name} if name == "kimi-k2" else {}
    write(folder / "f32.gguf", metadata | own, tensors)
    llama_cpp.quantize(folder / "f32.gguf", folder / "model.gguf", **tensor_types)
    write_dequantized(folder / "model.gguf", source, folder / "dequantized")
