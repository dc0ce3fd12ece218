"""What the plugin reads in a GGUF of Granite, Qwen3-MoE, GLM or Kimi K2."""

import json
import math

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import gguf_files, llama_cpp
from support.gguf_models import TINY

from ep_plugin.checkpoints.gguf.architectures import architecture_of
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.config import model_config
from ep_plugin.checkpoints.gguf.original import original_config
from ep_plugin.checkpoints.gguf.weights import find_weights
from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS


def read(path, original=None):
    """The configuration as transformers completes it, and the weights."""
    checkpoint = Checkpoint.open(path)
    if original:
        values = original_config(str(original), architecture_of(checkpoint))
    else:
        values = model_config(checkpoint)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    return config, find_weights(checkpoint, config)


def assert_same_weights(weights, dequantized):
    found, wanted = (
        dict(weights.dequantized(set(), torch.float32)),
        load_file(dequantized / WEIGHTS),
    )
    for prefix, layer in weights.experts.items():
        stacks = {
            role: torch.from_numpy(gguf.dequantize(np.array(stored.map()), stored.tensor.type))
            for role, stored in layer.items()
        }
        if prefix.endswith("block_sparse_moe.experts"):
            moe = prefix.removesuffix(".experts")
            found[f"{moe}.input_linear.weight"] = torch.cat([stacks["gate"], stacks["up"]], 1)
            found[f"{moe}.output_linear.weight"] = stacks["down"]
        else:
            for role, stack in stacks.items():
                found |= {f"{prefix}.{e}.{role}_proj.weight": w for e, w in enumerate(stack)}
    wanted.setdefault("lm_head.weight", wanted["model.embed_tokens.weight"])
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_the_configuration_and_the_weights_give_llama_cpps_logits(tiny_gguf, tmp_path, name):
    folder = tiny_gguf(name)
    config, weights = read(folder / "f32.gguf")
    source = {key: tensor.float() for key, tensor in load_file(folder / "source" / WEIGHTS).items()}
    torch.testing.assert_close(
        {k: w for k, w in weights.dequantized(set(), torch.float32) if k in source},
        {k: w for k, w in source.items() if k in weights.plain},
    )
    config.tie_word_embeddings = "lm_head.weight" not in source
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "source", config=config, dtype=torch.float32, experts_implementation="eager"
    )
    tokens, logits = llama_cpp.last_logits(folder / "f32.gguf", "Experts, grouped: 0123.", tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(logits, model(tokens[None]).logits[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_every_weight_is_found_with_either_configuration(tiny_gguf, name):
    folder = tiny_gguf(name)
    for original in (None, folder / "source"):
        config, weights = read(folder / "model.gguf", original)
        assert_same_weights(weights, folder / "dequantized")
        assert not config.tie_word_embeddings


@pytest.mark.parametrize("name", ["granitemoe", "glm4moe"])
def test_projections_that_the_converter_has_fused(tiny_gguf, tmp_path, name):
    folder = tiny_gguf(name)
    metadata, tensors = gguf_files.read(folder / "model.gguf")

    def fuse(target, names, axis):
        parts = [tensors.pop(part) for part in names]
        if len({kind for _, kind in parts}) > 1:
            parts = [(gguf.dequantize(*part), None) for part in parts]
        tensors[target] = np.concatenate([data for data, _ in parts], axis), parts[0][1]

    for block in ("blk.1", "blk.2"):
        for suffix in ("weight", "bias")[: 1 + (name == "glm4moe")]:
            fuse(f"{block}.attn_qkv.{suffix}", [f"{block}.attn_{r}.{suffix}" for r in "qkv"], 0)
        experts = [f"{block}.ffn_{role}_exps.weight" for role in ("gate", "up", "gate_up")]
        fuse(experts[2], experts[:2], 1)
    path = gguf_files.write(tmp_path / "fused.gguf", metadata, tensors, name)
    assert_same_weights(read(path)[1], folder / "dequantized")


def test_glm_air_has_no_norms_of_q_and_k_and_a_layer_that_drafts(tiny_gguf, tmp_path):
    vector = np.ones(256, np.float32)
    tensors = {f"blk.{layer}.attn_{r}_norm.weight": None for layer in range(3) for r in "qk"}
    tensors |= {"blk.3.nextn.enorm.weight": vector, "blk.3.post_attention_norm.weight": vector}
    keys = {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    source = tiny_gguf("glm4moe") / "model.gguf"
    config, weights = read(
        gguf_files.change(source, tmp_path / "air.gguf", keys, tensors, architecture="glm4moe")
    )
    assert (config.num_hidden_layers, config.use_qk_norm, len(weights.experts)) == (3, False, 2)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("granitemoe", "granitemoe.logit_scale", None),
        ("granitemoe", "granitemoe.residual_scale", math.nan),
        ("granitemoe", "granitemoe.rope.scaling.finetuned", False),
        ("granitemoe", "granitemoe.attention.head_count_kv", 3),
        ("granitemoe", "granitemoe.attention.head_count_kv", [2, 2, 2]),
        ("qwen3moe", "qwen3moe.rope.dimension_count", 64),
        ("qwen3moe", "qwen3moe.rope.scaling.type", "longrope"),
        ("qwen3moe", "qwen3moe.rope.scaling.yarn_truncate", False),
        ("qwen3moe", "prism.hadamard.version", 1),
        ("glm4moe", "glm4moe.expert_gating_func", 1),
        ("glm4moe", "glm4moe.expert_group_count", 4),
        ("glm4moe", "glm4moe.leading_dense_block_count", 3),
    ],
)
def test_a_value_that_the_model_cannot_have_names_its_key(tiny_gguf, tmp_path, name, key, value):
    source = tiny_gguf(name) / "model.gguf"
    path = gguf_files.change(source, tmp_path / "changed.gguf", {key: value}, architecture=name)
    with pytest.raises(LoadError, match=key):
        read(path)


def test_another_architectures_configuration_is_refused(tiny_gguf):
    with pytest.raises(LoadError, match="a qwen3moe GGUF has the weights of Qwen3MoeForCausalLM"):
        read(tiny_gguf("qwen3moe") / "model.gguf", tiny_gguf("glm4moe") / "source")
