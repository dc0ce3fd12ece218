"""The folder of a DeepSeek-V2-Lite without weights: each worker draws those for itself."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

FP8_BLOCK = 128

_V2_LITE: dict[str, Any] = dict(
    architectures=["DeepseekV2ForCausalLM"], dtype="bfloat16", vocab_size=102400,
    hidden_size=2048, intermediate_size=10944, num_hidden_layers=27, first_k_dense_replace=1,
    num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None, kv_lora_rank=512,
    qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408,
    moe_layer_freq=1, n_group=1, topk_group=1, topk_method="greedy", scoring_func="softmax",
    norm_topk_prob=False, max_position_embeddings=163840, bos_token_id=0, eos_token_id=1,
    rope_parameters=dict(
        rope_type="yarn", rope_theta=10000.0, factor=40.0, beta_fast=32.0, beta_slow=1.0,
        original_max_position_embeddings=4096, mscale=0.707, mscale_all_dim=0.707,
    ),
)  # fmt: skip
SIZES = {
    "v2-lite": _V2_LITE,
    "tiny": _V2_LITE | dict(
        vocab_size=1024, hidden_size=256, intermediate_size=256, num_hidden_layers=3,
        n_routed_experts=16, moe_intermediate_size=128,
    ),
}  # fmt: skip


def describe_model(size: str, fp8: bool) -> Any:
    settings = dict(SIZES[size])
    if fp8:
        # vLLM refuses a dense layer that is no whole number of blocks, as V2-Lite's one is.
        settings["intermediate_size"] += -settings["intermediate_size"] % FP8_BLOCK
        settings["quantization_config"] = dict(
            quant_method="fp8",
            fmt="e4m3",
            activation_scheme="dynamic",
            weight_block_size=[FP8_BLOCK] * 2,
        )
    return transformers.DeepseekV2Config(**settings)


def write_model(config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    words = {f"w{index}": index for index in range(config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="w0", eos_token="w1"
    ).save_pretrained(folder)


def count_parameters(config: Any) -> int:
    with torch.device("meta"):
        return int(transformers.DeepseekV2ForCausalLM(config).num_parameters())
