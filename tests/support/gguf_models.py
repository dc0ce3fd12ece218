"""Converts Granite, Qwen3-MoE and GLM to GGUF as llama.cpp's converter lays them out, and back.

It shares no code with the plugin, and llama.cpp's logits vouch for what it writes.
"""

import json
import re
import shutil
from collections import defaultdict

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from integration.demo import tiny_model
from integration.demo.tiny_model import WEIGHTS
from support import gguf_files, llama_cpp

ARCHITECTURES = {"granitemoe": "granitemoe", "qwen3_moe": "qwen3moe", "glm4_moe": "glm4moe"}
TOKENIZERS = {"granitemoe": "refact", "qwen3moe": "qwen2", "glm4moe": "glm4"}

_COMMON = dict(
    vocab_size=258, bos_token_id=256, eos_token_id=257, max_position_embeddings=2048,
    hidden_size=256, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2,
    num_experts_per_tok=2, initializer_range=0.06,
)  # fmt: skip
_ROPE = dict(rope_type="default", rope_theta=50000.0)
_YARN = _ROPE | dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=512)
# Each with the types that it has besides those of a Q4_K_M.
TINY = {
    "granitemoe": (
        transformers.GraniteMoeConfig(
            **_COMMON, intermediate_size=512, num_local_experts=5, rope_parameters=_ROPE,
            tie_word_embeddings=True, attention_multiplier=0.2, embedding_multiplier=3.0,
            residual_multiplier=0.7, logits_scaling=1.5,
        ),
        {"blk.0.ffn_.*_exps": "bf16", "blk.1.attn_q": "iq3_s", "blk.2.attn_k": "f16"},
    ),
    "qwen3moe": (
        transformers.Qwen3MoeConfig(
            **_COMMON | {"num_key_value_heads": 1}, head_dim=128, moe_intermediate_size=512,
            num_experts=5, norm_topk_prob=True, rope_parameters=_YARN,
        ),
        {
            "blk.1.ffn_up_exps": "f16", "blk.2.ffn_down_exps": "f32", "blk.0.attn_output": "mxfp4",
            "blk.1.attn_k": "q2_k", "blk.2.attn_v": "iq4_nl",
        },
    ),
    "glm4moe": (
        transformers.Glm4MoeConfig(
            **_COMMON, head_dim=128, intermediate_size=512, moe_intermediate_size=384,
            n_routed_experts=5, routed_scaling_factor=2.5, attention_bias=True, use_qk_norm=True,
            rope_parameters=_ROPE | {"partial_rotary_factor": 0.5},
        ),
        {"blk.0.ffn_up": "q3_k", "blk.1.ffn_down_shexp": "q5_1", "blk.2.attn_q": "iq4_xs"},
    ),
}  # fmt: skip

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
}


def _metadata(config, architecture):
    keys = {key: getattr(config, name) for key, name in _KEYS.items() if hasattr(config, name)}
    rope = config.rope_parameters
    keys["rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", rope["factor"]
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if architecture == "granitemoe":
        keys["rope.dimension_count"] = config.hidden_size // config.num_attention_heads
    if architecture == "glm4moe":
        keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
        keys |= {"expert_gating_func": 2, "expert_weights_norm": config.norm_topk_prob}
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def _stored_names(name, table):
    """Granite's gate and up are one tensor, which the converter cuts in two."""
    if "input_linear" in name:
        return [f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight" for role in ("gate", "up")]
    name = re.sub(r"experts\.\d+\.", "experts.", name).replace("correction_bias", "correction.bias")
    return [table.get_name(name, try_suffixes=(".weight", ".bias"))]


def _row_order(name, config):
    """Which rows of the original the file has. Granite's Q and K are permuted as Llama's are."""
    if config.model_type != "granitemoe" or not re.search(r"\.[qk]_proj", name):
        return slice(None)
    heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
    half = config.hidden_size // config.num_attention_heads // 2
    return [
        (2 * head + side) * half + i
        for head in range(heads)
        for i in range(half)
        for side in (0, 1)
    ]


def _open(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return config, architecture, gguf.get_tensor_name_map(number, config.num_hidden_layers)


def write(folder, path, tokenizer, dtype=torch.float32):
    """The model in `folder`, with that tokenizer's metadata. Vectors and routers are in FP32."""
    config, architecture, table = _open(folder)
    tensors, experts = {}, defaultdict(dict)
    for name, tensor in load_file(folder / WEIGHTS).items():
        names = _stored_names(name, table)
        if expert := re.search(r"experts\.(\d+)\.", name):
            experts[names[0]][int(expert[1])] = tensor
        elif len(names) == 2:
            tensors |= zip(names, tensor.chunk(2, dim=1), strict=True)
        else:
            tensors[names[0]] = tensor[_row_order(name, config)]
    for name, each in experts.items():
        tensors[name] = torch.stack([each[expert] for expert in range(len(each))])
    for name, tensor in tensors.items():
        if dtype == torch.float32 or tensor.ndim == 1 or "gate_inp" in name:
            tensors[name] = tensor.float().contiguous().numpy()
        else:
            data = tensor.bfloat16().contiguous().view(torch.uint8).numpy()
            tensors[name] = data, gguf.GGMLQuantizationType.BF16
    metadata = _metadata(config, architecture) | tokenizer
    metadata["tokenizer.ggml.pre"] = TOKENIZERS[architecture]
    return gguf_files.write(path, metadata, tensors, architecture)


def whole_tokenizer(folder):
    """The metadata of a published byte-level tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = {index: 3 if t.special else 4 for index, t in tokenizer.added_tokens_decoder.items()}
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    keys = {
        "model": "gpt2", "tokens": tokens, "merges": [" ".join(pair) for pair in merges],
        "token_type": [added.get(index, 1) for index in range(len(tokens))],
        "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id,
        "padding_token_id": tokenizer.pad_token_id, "add_bos_token": False,
    }  # fmt: skip
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def write_dequantized(path, source, folder):
    """`source` with the values that the gguf package reads in the file."""
    config, _, table = _open(source)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    tensors = {}
    for name in load_file(source / WEIGHTS):
        parts = [torch.tensor(stored[part]) for part in _stored_names(name, table)]
        if expert := re.search(r"experts\.(\d+)\.", name):
            tensors[name] = parts[0][int(expert[1])].clone()
        elif len(parts) == 2:
            tensors[name] = torch.cat(parts, dim=1)
        else:
            tensors[name] = torch.empty_like(parts[0])
            tensors[name][_row_order(name, config)] = parts[0]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def make(architecture, folder):
    """As gguf_files.make() does."""
    llama_cpp.need("llama-quantize")
    source, (config, tensor_types) = folder / "source", TINY[architecture]
    tiny_model.write_tokenizer(source)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(source)
    gguf_files.vary_vectors(source)
    write(source, folder / "f32.gguf", gguf_files.tokenizer_metadata(source))
    llama_cpp.quantize(folder / "f32.gguf", folder / "model.gguf", **tensor_types)
    write_dequantized(folder / "model.gguf", source, folder / "dequantized")
