"""A DeepSeek V4 with random weights, under the names and in the types of DeepSeek's checkpoints.

Its attention is the sliding window alone. Layer 0 routes by a hash of the token, layer 1 by score.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from integration.demo.tiny_model import BLOCK, WEIGHTS, write_tokenizer

HIDDEN, INNER, EXPERTS, TOPK, VOCABULARY = 1024, 256, 8, 6, 258
# The head's size is DeepSeek's own, as vLLM's kernels accept no other.
_HEADS, _HEAD, _GROUPS, _RANK, _STREAMS = 16, 512, 2, 256, 4
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

CONFIG: dict[str, Any] = dict(
    architectures=["DeepseekV4ForCausalLM"], model_type="deepseek_v4", dtype="bfloat16",
    vocab_size=VOCABULARY, bos_token_id=256, eos_token_id=257, max_position_embeddings=2048,
    hidden_size=HIDDEN, num_hidden_layers=2, num_hash_layers=1, num_nextn_predict_layers=0,
    num_attention_heads=_HEADS, num_key_value_heads=1, head_dim=_HEAD, qk_rope_head_dim=64,
    q_lora_rank=_RANK, o_lora_rank=_RANK, o_groups=_GROUPS, hc_mult=_STREAMS,
    compress_ratios=[0, 0], sliding_window=128,
    n_routed_experts=EXPERTS, n_shared_experts=1, num_experts_per_tok=TOPK,
    moe_intermediate_size=INNER, scoring_func="sqrtsoftplus", topk_method="noaux_tc",
    norm_topk_prob=True, routed_scaling_factor=1.5, swiglu_limit=10.0,
    rope_theta=10000, compress_rope_theta=160000,
    rope_scaling=dict(
        type="yarn", factor=4, beta_fast=32, beta_slow=1, original_max_position_embeddings=512
    ),
)  # fmt: skip
_QUANTIZATION = dict(
    quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", scale_fmt="ue8m0",
    weight_block_size=[BLOCK, BLOCK],
)  # fmt: skip


def write_v4(folder: Path, dequantized: Path, expert_dtype: str = "fp4") -> None:
    """As V4 Flash, or with "fp8" as Flash-Base; and the same values in FP32 for transformers."""
    torch.manual_seed(0)
    stored = dict(_plain_tensors())
    exact = {name: t.float() if t.is_floating_point() else t for name, t in stored.items()}
    for name, rows, cols in _matrices():
        quantize = _mxfp4 if ".experts." in name and expert_dtype == "fp4" else _fp8
        codes, scales, exact[f"{name}.weight"] = quantize(rows, cols)
        stored[f"{name}.weight"] = codes
        stored[f"{name}.scale"] = (
            scales.to(torch.float8_e8m0fnu) if expert_dtype == "fp4" else scales
        )
    quantized = dict(CONFIG, expert_dtype=expert_dtype, quantization_config=_QUANTIZATION)
    for path, tensors, config in ((folder, stored, quantized), (dequantized, exact, CONFIG)):
        write_tokenizer(path)
        save_file(tensors, path / WEIGHTS, {"format": "pt"})
        (path / "config.json").write_text(json.dumps(config, indent=1))


def _plain_tensors() -> Iterator[tuple[str, Tensor]]:
    def random(rows: int, cols: int) -> Tensor:
        return torch.randn(rows, cols).mul(cols**-0.5)

    def mixer(prefix: str, rows: int, scales: int) -> Iterator[tuple[str, Tensor]]:
        yield f"{prefix}_fn", random(rows, _STREAMS * HIDDEN)
        yield f"{prefix}_base", torch.zeros(rows)
        yield f"{prefix}_scale", torch.full((scales,), 0.5)

    yield "embed.weight", torch.randn(VOCABULARY, HIDDEN).bfloat16()
    yield "head.weight", random(VOCABULARY, HIDDEN).bfloat16()
    yield "norm.weight", torch.ones(HIDDEN).bfloat16()
    yield from mixer("hc_head", _STREAMS, 1)
    norms = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn.q_norm": _RANK, "attn.kv_norm": _HEAD}
    for layer in ("layers.0", "layers.1"):
        for name, size in norms.items():
            yield f"{layer}.{name}.weight", torch.ones(size).bfloat16()
        for part in ("attn", "ffn"):
            yield from mixer(f"{layer}.hc_{part}", (2 + _STREAMS) * _STREAMS, 3)
        yield f"{layer}.attn.attn_sink", torch.zeros(_HEADS)
        yield f"{layer}.ffn.gate.weight", random(EXPERTS, HIDDEN).bfloat16()
    yield "layers.0.ffn.gate.tid2eid", torch.randint(EXPERTS, (VOCABULARY, TOPK))  # with repeats
    yield "layers.1.ffn.gate.bias", 0.1 * torch.randn(EXPERTS)


def _matrices() -> Iterator[tuple[str, int, int]]:
    for layer in ("layers.0", "layers.1"):
        yield f"{layer}.attn.wq_a", _RANK, HIDDEN
        yield f"{layer}.attn.wq_b", _HEADS * _HEAD, _RANK
        yield f"{layer}.attn.wkv", _HEAD, HIDDEN
        yield f"{layer}.attn.wo_a", _GROUPS * _RANK, _HEADS * _HEAD // _GROUPS
        yield f"{layer}.attn.wo_b", HIDDEN, _GROUPS * _RANK
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
            yield f"{layer}.ffn.{expert}.w1", INNER, HIDDEN
            yield f"{layer}.ffn.{expert}.w3", INNER, HIDDEN
            yield f"{layer}.ffn.{expert}.w2", HIDDEN, INNER


def _powers_of_two(rows: int, cols: int, about: float) -> Tensor:
    return (torch.tensor(about).log2().floor() + torch.randint(2, (rows, cols))).exp2()


def _fp8(rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random codes, their scales, and the values that they stand for."""
    codes = (64 * torch.randn(rows, cols)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = _powers_of_two(rows // BLOCK, cols // BLOCK, cols**-0.5 / 64)
    return codes, scales, codes.float() * scales.kron(torch.ones(BLOCK, BLOCK))


def _mxfp4(rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.randint(16, (rows, cols))
    scales = _powers_of_two(rows, cols // 32, cols**-0.5 / 3)
    values = torch.cat([_E2M1, -_E2M1])[codes] * scales.repeat_interleave(32, 1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8), scales, values
