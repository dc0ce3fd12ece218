"""What the plugin reads in a GGUF, and which files it refuses. llama.cpp vouches for the files."""

import json
import random
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import gguf_files, llama_cpp
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ep_plugin.engines.gguf.checkpoint import Checkpoint
from ep_plugin.engines.gguf.config import check_architecture, model_config
from ep_plugin.engines.gguf.folder import write_model_folder
from ep_plugin.engines.gguf.weights import find_weights
from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

UP = "blk.2.ffn_up_exps.weight"


def weights_of(path):
    checkpoint = Checkpoint.open(path)
    check_architecture(checkpoint)
    return find_weights(checkpoint.tensors, SimpleNamespace(**model_config(checkpoint)))


def refusal(path):
    with pytest.raises(LoadError) as error:
        weights_of(path)
    return str(error.value)


@pytest.fixture
def small(tiny_gguf):
    return tiny_gguf("small") / "model.gguf"


@pytest.fixture
def changed(small, tmp_path):
    """changed(keys, tensors) is a copy of the small file. None removes an entry."""

    def write(keys=None, tensors=None, **arguments):
        merged = [
            old | (new or {})
            for old, new in zip(gguf_files.read(small), (keys, tensors), strict=True)
        ]
        kept = [{key: value for key, value in part.items() if value is not None} for part in merged]
        return gguf_files.write(tmp_path / "changed.gguf", *kept, **arguments)

    return write


@pytest.mark.parametrize("name", ["v3", "v2-lite", "old"])
def test_llama_cpp_finds_the_same_model_in_the_test_files(tiny_gguf, tmp_path, name):
    folder = tiny_gguf(name)
    tokens, logits = llama_cpp.last_logits(folder / "f32.gguf", "Experts, grouped: 0123.", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "source", dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        torch.testing.assert_close(logits, model(tokens[None]).logits[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["v3", "v2-lite", "old"])
def test_the_metadata_gives_the_original_configuration(tiny_gguf, name):
    folder = tiny_gguf(name)
    original = json.loads((folder / "source/config.json").read_text())
    found = model_config(Checkpoint.open(folder / "model.gguf"))
    assert found.pop("num_nextn_predict_layers") == 0
    assert found == {key: original[key] for key in found}


def assert_same_weights(path, dequantized):
    weights = weights_of(path)
    found = dict(weights.dequantized(set(), torch.float32))
    for prefix, layer in weights.experts.items():
        for role, stored in layer.items():
            for expert, matrix in enumerate(
                gguf.dequantize(np.array(stored.map()), stored.tensor.type)
            ):
                found[f"{prefix}.{expert}.{role}_proj.weight"] = torch.from_numpy(matrix)
    torch.testing.assert_close(found, load_file(dequantized / WEIGHTS), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["small", "old"])
def test_any_shard_gives_every_weight(tiny_gguf, tmp_path, name):
    shards = llama_cpp.split(tiny_gguf(name) / "model.gguf", tmp_path / "shards", 10)
    assert_same_weights(shards[2], tiny_gguf(name) / "dequantized")


def test_gate_and_up_in_one_tensor(tiny_gguf, tmp_path):
    folder = tiny_gguf("old")
    metadata, tensors = gguf_files.read(folder / "model.gguf")
    (gate, kind), (up, _) = tensors.pop("blk.2.ffn_gate_exps.weight"), tensors.pop(UP)
    tensors["blk.2.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), kind)
    path = gguf_files.write(tmp_path / "fused.gguf", metadata, tensors)
    assert_same_weights(path, folder / "dequantized")


def test_a_multi_token_prediction_layer_is_left_out(small, changed):
    vector = np.ones(256, np.float32)
    path = changed(
        {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1},
        {"blk.3.nextn.enorm.weight": vector, "blk.3.attn_norm.weight": vector},
    )
    assert_same_weights(path, small.parent / "dequantized")


@pytest.mark.parametrize(
    ("experts", "gating", "routing"),
    [
        (256, 2, (8, 4, "noaux_tc")),
        (160, None, (8, 3, "group_limited_greedy")),
        (64, None, (1, 1, "greedy")),
    ],
    ids=["v3", "v2", "v2-lite"],
)
def test_a_file_without_groups_gets_deepseeks(changed, caplog, experts, gating, routing):
    keys = {"group_count": None, "group_used_count": None, "count": experts, "gating_func": gating}
    biases = {} if gating else {f"blk.{layer}.exp_probs_b.bias": None for layer in (1, 2)}
    path = changed({f"deepseek2.expert_{key}": value for key, value in keys.items()}, biases)
    config = model_config(Checkpoint.open(path))
    assert (config["n_group"], config["topk_group"], config["topk_method"]) == routing
    assert ("names no expert groups" in caplog.text) == (experts != 64)


@pytest.mark.parametrize("kind", ["q3_k", "q4_1", "iq4_nl", "f16"])
def test_another_expert_format_is_named(small, tmp_path, kind):
    path = tmp_path / "other.gguf"
    llama_cpp.quantize(small.with_name("f32.gguf"), path, "Q8_0", **{UP: kind})
    assert f"tensor {UP} is {kind.upper()}, and routed experts must be one of" in refusal(path)


def test_a_truncated_file_names_its_first_short_tensor(small, tmp_path):
    path, whole = tmp_path / "short.gguf", small.read_bytes()
    tensors = gguf.GGUFReader(small).tensors
    up = next(tensor for tensor in tensors if tensor.name == UP)
    for tensor in (tensors[0], up, tensors[-1]):
        path.write_bytes(whole[: tensor.data_offset + tensor.n_bytes - 1])
        assert f"{path} is truncated" in refusal(path)
        assert f"tensor {tensor.name} ends at" in refusal(path)
    for size in (0, 3, 20, 500, 3000, up.field.offset + 10):
        path.write_bytes(whole[:size])
        assert "ends within its header" in refusal(path)


def test_shards_that_are_missing_swapped_renamed_or_short(small, tmp_path):
    first, second, third = llama_cpp.split(small, tmp_path / "shards", 20)
    assert "is one of 3 shards" in refusal(shutil.copy(first, tmp_path / "model.gguf"))
    third.write_bytes(third.read_bytes()[:-4096])
    assert f"{third} is truncated" in refusal(first)
    third.replace(tmp_path / "elsewhere")
    assert f"lacks {third.name}" in refusal(first)
    shutil.copy(second, third)
    assert f"{third} holds shard 2" in refusal(first)
    assert "Join the pieces" in refusal(shutil.copy(first, tmp_path / "model.gguf.part1of2"))
    assert "there is no file" in refusal(tmp_path / "absent.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {UP: None}, f"has no tensor {UP}"),
        ({}, {"blk.0.attn_v_b.weight": None}, "has no tensor blk.0.attn_v_b.weight"),
        ({}, {"output.weight": None}, "has no tensor output.weight"),
        ({}, {"blk.1.attn_output.bias": np.ones(256, np.float32)}, "attn_output.bias has no place"),
        ({"deepseek2.block_count": 2}, {}, "tensor blk.2."),
        ({"deepseek2.expert_count": 4}, {}, "ffn_gate_inp.weight is [5, 256], where the model"),
        ({"deepseek2.attention.kv_lora_rank": None}, {}, "no deepseek2.attention.kv_lora_rank"),
        ({"deepseek2.expert_gating_func": 3}, {}, "expert_gating_func 3"),
        ({"deepseek2.expert_gating_func": None}, {}, "a routing bias but no sigmoid"),
        ({"deepseek2.rope.scaling.type": "linear"}, {}, "RoPE scaling is linear"),
        ({"deepseek2.attention.temperature_scale": 0.1}, {}, "scales attention by position"),
    ],
)
def test_what_does_not_fit_the_model_is_named(changed, keys, tensors, message):
    assert message in refusal(changed(keys, tensors))


def test_another_architecture_is_named(changed):
    assert "architecture is qwen3moe, not deepseek2" in refusal(changed(architecture="qwen3moe"))


def test_another_tokenizer_is_refused_only_where_it_is_needed(changed, tmp_path):
    checkpoint = Checkpoint.open(changed({"tokenizer.ggml.pre": "kimi-k2"}))
    with pytest.raises(LoadError, match=r"kimi-k2.*--tokenizer"):
        write_model_folder(checkpoint, tmp_path, config=True, tokenizer=True)
    assert (write_model_folder(checkpoint, tmp_path, True, False) / "config.json").exists()


def test_files_that_differ_in_a_format_get_different_folders(small, tmp_path):
    other = llama_cpp.quantize(small.with_name("f32.gguf"), tmp_path / "other.gguf", "Q8_0")
    folders = [
        write_model_folder(Checkpoint.open(p), tmp_path, True, True) for p in (small, small, other)
    ]
    assert folders[0] == folders[1] != folders[2]


BOS, EOS, USER = (f"<\uff5c{name}\uff5c>" for name in ("begin\u2581of", "end\u2581of", "User"))
TOOL = "<\uff5ctool\u2581sep\uff5c>"
PIECES = [
    "the", "Expert", "it's", " ", " ", "  ", "\t", "\n", "\r\n", "7", "2048", "3.14", "...", "(x)",
    "#define", "_", "naïve", "e\u0301", "Привет", "բարեւ", "مرحبا", "हिन्दी", "专家", "ひらがな",
    "한국어", "。", "\uff0c", "“", "€", "½", "🙂", "\U0001d400", "\u00a0", USER, EOS,
    TOOL,
]  # fmt: skip


@pytest.mark.parametrize(("rule", "add_bos"), [("deepseek-v3", True), ("deepseek-llm", False)])
def test_the_tokenizer_agrees_with_llama_cpp(changed, tmp_path, rule, add_bos):
    """The merges are learnt on unsplit text, so a split in the wrong place changes the tokens."""
    text = "".join(random.Random(0).choices(PIECES, k=6000))
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator([text], trainer)
    learnt = json.loads(learner.to_str())["model"]
    keys = {
        "pre": rule, "tokens": [BOS, EOS, *learnt["vocab"], USER, TOOL],
        "token_type": [3, 3, *[1] * len(learnt["vocab"]), 4, 3],
        "merges": [" ".join(pair) for pair in learnt["merges"]],
        "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": add_bos,
    }  # fmt: skip
    template = {"tokenizer.chat_template": "{{ bos_token }}" + USER + "{{ messages[0].content }}"}
    path = changed({f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template)

    folder = write_model_folder(Checkpoint.open(path), tmp_path, config=True, tokenizer=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    assert ids == llama_cpp.tokenize(path, text, tmp_path)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text.replace(EOS, "")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert chat == f"{BOS}{USER}Hi"
