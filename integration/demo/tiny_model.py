"""A DeepSeek with random weights and a byte-level tokenizer, small enough to serve on a CPU."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

BLOCK = 128
NUM_LAYERS = 3
NUM_MOE_LAYERS = 2
WEIGHTS = "model.safetensors"

# The head sizes are DeepSeek's own, as vLLM's MLA kernels accept no others. So is YaRN, without
# which vLLM's CPU kernel gives wrong results.
YARN = dict(
    rope_type="yarn", rope_theta=10000.0, factor=4.0, beta_fast=32.0, beta_slow=1.0,
    original_max_position_embeddings=512, mscale=1.0, mscale_all_dim=1.0,
)  # fmt: skip
_COMMON: dict[str, Any] = dict(
    vocab_size=258, bos_token_id=256, eos_token_id=257, max_position_embeddings=2048,
    hidden_size=1024, intermediate_size=1024, initializer_range=0.04,
    num_hidden_layers=NUM_LAYERS, first_k_dense_replace=NUM_LAYERS - NUM_MOE_LAYERS,
    num_attention_heads=16, num_key_value_heads=16, kv_lora_rank=512,
    qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=16, moe_layer_freq=1, rope_parameters=YARN,
)  # fmt: skip


def write_v3(folder: Path, **changes: Any) -> None:
    """BF16, with V3's and R1's routing."""
    settings = dict(
        _COMMON, q_lora_rank=256, n_shared_experts=1, moe_intermediate_size=256,
        num_experts_per_tok=4, n_group=4, topk_group=2, topk_method="noaux_tc",
        scoring_func="sigmoid",
    )  # fmt: skip
    config = transformers.DeepseekV3Config(**settings | changes)
    _write(transformers.DeepseekV3ForCausalLM, config, folder)


def write_v2_lite(folder: Path, **changes: Any) -> None:
    """BF16, with V2-Lite's routing and, like it, an intermediate size that 256 does not divide."""
    settings = dict(
        _COMMON, q_lora_rank=None, n_shared_experts=2, moe_intermediate_size=384,
        num_experts_per_tok=6, n_group=1, topk_group=1, topk_method="greedy",
        scoring_func="softmax", norm_topk_prob=False,
    )  # fmt: skip
    config = transformers.DeepseekV2Config(**settings | changes)
    _write(transformers.DeepseekV2ForCausalLM, config, folder)


def write_fp8(source: Path, folder: Path, dequantized: Path) -> None:
    """`source` in FP8 with 128x128 blocks, and the same values in FP32 for transformers."""
    tensors = load_file(source / WEIGHTS)
    exact = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name in tensors if "proj" in name]:
        rows, cols = tensors[name].shape
        padded = torch.nn.functional.pad(exact[name], (0, 0, 0, -rows % BLOCK))
        blocks = padded.view(-1, BLOCK, cols // BLOCK, BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        quantized = (blocks / scales).to(torch.float8_e4m3fn)
        tensors[name] = quantized.view(-1, cols)[:rows]
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        exact[name] = (quantized.float() * scales).view(-1, cols)[:rows]
    quantization = dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK] * 2
    )
    _derive(source, folder, tensors, quantization_config=quantization)
    _derive(source, dequantized, exact)


def write_with_mtp(source: Path, folder: Path) -> None:
    """`source` with a multi-token prediction layer, a copy of its last one."""
    tensors = load_file(source / WEIGHTS)
    last, extra = f"model.layers.{NUM_LAYERS - 1}.", f"model.layers.{NUM_LAYERS}."
    norm = tensors["model.norm.weight"]
    added = {name.removeprefix(last): t for name, t in tensors.items() if name.startswith(last)}
    added |= {
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "eh_proj.weight": torch.eye(len(norm), dtype=norm.dtype).repeat(1, 2) / 2,
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "shared_head.norm.weight": norm,
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    tensors |= {extra + name: tensor.clone() for name, tensor in added.items()}
    _derive(source, folder, tensors, num_nextn_predict_layers=1)


def write_tokenizer(folder: Path) -> None:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def _write(model_class: Any, config: Any, folder: Path) -> None:
    write_tokenizer(folder)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model_class(config).to(torch.bfloat16).save_pretrained(folder)


def _derive(source: Path, folder: Path, tensors: dict[str, Tensor], **changes: object) -> None:
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=1))
