"""The tools read a config.json as vLLM does."""

import json
import sys

import pytest
import torch
from support import commands

from ep_plugin.errors import InputError
from ep_plugin.tools.workloads.models import MAX_BYTES, find_model

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
V3 = SIZES | {"model_type": "deepseek_v3", "n_routed_experts": 16, "moe_intermediate_size": 128}
GRANITE = SIZES | {"model_type": "granitemoe", "num_local_experts": 32}
QWEN = SIZES | {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 64}
VISION = {"model_type": "qwen3_vl_moe", "text_config": QWEN | {"model_type": "qwen3_vl_moe_text"}}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def folder_with(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return str(path)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("config", "stored"),
    [
        (V3 | {"torch_dtype": "float16"}, None),
        (V3 | {"dtype": "float16"}, None),
        (V3 | {"dtype": "bfloat16", "torch_dtype": "float16"}, None),
        (V3 | {"torch_dtype": "float32"}, torch.float16),
        (V3, torch.float16),
        (V3, torch.float32),
        (GRANITE | {"torch_dtype": "bfloat16", "top_k": 50}, None),
        (GRANITE | {"model_type": "mixtral", "dtype": "float16", "limit": float("inf")}, None),
        (QWEN | {"dtype": "bfloat16", "quantization_config": FP8}, None),
        (VISION | {"dtype": "float16", "quantization_config": FP8}, None),
        (VISION | {"text_config": VISION["text_config"] | {"dtype": "float16"}}, None),
    ],
)
def test_the_reader_agrees_with_vllm(tmp_path, config, stored):
    from safetensors.torch import save_file
    from vllm.config.model import _get_and_verify_dtype
    from vllm.config.utils import getattr_iter
    from vllm.transformers_utils.config import CONFIG_FIELD_ALIASES, get_config
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    folder = folder_with(tmp_path, config)
    if stored:
        weights = {"weight": torch.zeros(1, dtype=stored)}
        save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    whole = get_config(folder, trust_remote_code=False)
    theirs = ModelArchConfigConvertorBase(whole, whole.get_text_config())
    ours = find_model(folder)
    assert (ours.hidden, ours.num_experts, ours.topk, ours.intermediate) == (
        theirs.get_hidden_size(),
        theirs.get_num_experts(),
        theirs.get_num_experts_per_token(),
        getattr_iter(theirs.hf_text_config, CONFIG_FIELD_ALIASES["moe_intermediate_size"]),
    )
    dtype = _get_and_verify_dtype(folder, whole, "auto", is_pooling_model=False)
    assert getattr(torch, ours.dtype) == dtype
    assert ours.fp8_experts == (theirs.get_quantization_config() is not None)


@pytest.mark.parametrize(
    ("fields", "unsupported"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantization awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "quantization gptq"),
        ({"quantization_config": FP8 | {"weight_block_size": [1, 32]}}, "block_size [1, 32]"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"mlp_hidden_act": "relu2"}, "activation 'relu2'"),
        ({"model_type": "gpt_oss"}, "an expert bias"),
        ({"text_config": V3 | {"model_type": "llama4_text"}}, "a router weight on the input"),
    ],
)
def test_what_only_vllms_experts_can_run(tmp_path, fields, unsupported):
    model = find_model(folder_with(tmp_path, V3 | fields))
    assert unsupported in model.unsupported and not model.fp8_experts


@pytest.mark.vllm
def test_a_quantized_model_has_the_format_that_a_load_gives_it(tmp_path):
    from support.quantized import KINDS

    variants = {}
    for name, kind in KINDS.items():
        model = find_model(folder_with(tmp_path, V3 | {"quantization_config": kind.config}))
        assert (model.weights.format, model.unsupported) == (kind.format, None)
        variants[name] = model.weights.variant
    assert (variants["awq"], variants["gptq"]) == ("int4_g128_zp", "gptq")
    assert (variants["fp8-tensor"], variants["quark-fp8-channel"]) == ("fp8_tensor", "fp8_channel")
    assert variants["quark-mxfp4"] == "mxfp4"


@pytest.mark.vllm
def test_a_latent_size_is_what_is_dispatched_however_deep_the_fields_lie(tmp_path):
    config = {"thinker_config": {"text_config": V3 | {"moe_latent_size": 128}}}
    assert find_model(folder_with(tmp_path, config)).hidden == 128


def test_a_hub_name_is_found_by_the_hubs_client(tmp_path):
    """In its cache, so that the test needs no network."""
    repository, commit = tmp_path / "models--someone--tiny-moe", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    folder_with(repository / "snapshots" / commit, GRANITE)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def resolve(name):
        line = f"profiles resolve --model {name} --gpu H200 --ranks 2 --capacity 8 --json"
        return commands.run(*line.split(), HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")

    assert resolve("someone/tiny-moe").document["families"][0]["key"]["experts_per_rank"] == 16
    assert "no preset and no folder" in resolve("someone/else").error(2)


def test_a_hub_name_without_the_hubs_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"cannot be had from Hugging Face .*huggingface_hub"):
        find_model("someone/tiny-moe")


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(256 * MAX_BYTES)
    with pytest.raises(InputError, match="over 16 MB"):
        find_model(str(tmp_path))
