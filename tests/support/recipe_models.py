"""A LoRA adapter for the tiny DeepSeek's experts, and a tiny gpt-oss."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from integration.demo.tiny_model import WEIGHTS, write_tokenizer

RANK = 8


def write_lora(source, folder):
    """`folder` gets the adapter, and the model that it makes of `source`, in FP32."""
    tensors = {name: tensor.float() for name, tensor in load_file(source / WEIGHTS).items()}
    random, adapter = torch.Generator().manual_seed(0), {}
    for name in [name for name in tensors if ".mlp.experts." in name]:
        rows, cols = tensors[name].shape
        a, b = (
            (torch.randn(shape, generator=random) / 10).bfloat16()
            for shape in ((RANK, cols), (rows, RANK))
        )
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        tensors[name] += b.float() @ a.float()
    shutil.copytree(source, folder / "merged", ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(tensors, folder / "merged" / WEIGHTS, {"format": "pt"})
    (folder / "adapter").mkdir()
    save_file(adapter, folder / "adapter" / "adapter_model.safetensors")
    targets = ["gate_proj", "up_proj", "down_proj"]
    settings = dict(peft_type="LORA", r=RANK, lora_alpha=RANK, target_modules=targets)
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(settings))


def write_gpt_oss(folder):
    config = transformers.GptOssConfig(
        vocab_size=258, bos_token_id=256, eos_token_id=257, hidden_size=512, head_dim=64,
        intermediate_size=256, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=2,
        num_local_experts=16, num_experts_per_tok=4, initializer_range=0.04,
    )  # fmt: skip
    write_tokenizer(folder)
    torch.manual_seed(0)
    transformers.GptOssForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
