"""What the plugin reads in a GGUF, and which files it refuses. llama.cpp vouches for the files."""

import json
import math
import shutil
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import gguf_files, llama_cpp

from ep_plugin.checkpoints.gguf.architectures.parts import check_groups
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.config import model_config
from ep_plugin.checkpoints.gguf.errors import naming_settings
from ep_plugin.checkpoints.gguf.folder import write_model_folder
from ep_plugin.checkpoints.gguf.generation import generation_config
from ep_plugin.checkpoints.gguf.paths import is_gguf
from ep_plugin.checkpoints.gguf.weights import find_weights
from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

UP = "blk.2.ffn_up_exps.weight"
as_in_vllm = naming_settings("--tokenizer", "--hf-config-path", "--hf-overrides")


@as_in_vllm
def weights_of(path, overrides=None):
    checkpoint = Checkpoint.open(path)
    config = SimpleNamespace(**model_config(checkpoint, overrides) | (overrides or {}))
    return find_weights(checkpoint, config)


@as_in_vllm
def folder_of(path, cache, tokenizer=True):
    checkpoint = Checkpoint.open(path)
    configs = model_config(checkpoint), generation_config(checkpoint.metadata)
    return write_model_folder(checkpoint, cache, *configs, tokenizer).path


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
    return partial(gguf_files.change, small, tmp_path / "changed.gguf")


@pytest.mark.parametrize("name", ["v3", "v2-lite", "old"])
@pytest.mark.slow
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
    given = gguf_files.what_old_files_lack(folder / "source") if name == "old" else {}
    found = model_config(Checkpoint.open(folder / "model.gguf"), given) | given
    assert found.pop("num_nextn_predict_layers") == 0
    assert found == {key: original[key] for key in found}


def assert_same_weights(path, dequantized):
    weights = weights_of(path, gguf_files.what_old_files_lack(dequantized))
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


def in_deepseek2(keys):
    return {f"deepseek2.{key}": value for key, value in keys.items()}


NO_GROUPS = {"expert_group_count": None, "expert_group_used_count": None}
NO_BETAS = {"rope.scaling.yarn_beta_fast": None, "rope.scaling.yarn_beta_slow": None}
NO_BIAS = {f"blk.{layer}.exp_probs_b.bias": None for layer in (1, 2)}


@pytest.mark.parametrize(
    ("shape", "gating", "routing"),
    [
        ((61, 7168, 256, 129280), 2, (8, 4, "noaux_tc")),
        ((60, 5120, 160, 102400), None, (8, 3, "group_limited_greedy")),
        ((27, 2048, 64, 102400), None, (1, 1, "greedy")),
        ((61, 7168, 384, 163840), 2, (1, 1, "noaux_tc")),
    ],
    ids=["v3", "v2", "v2-lite", "kimi-k2"],
)
def test_an_old_file_of_a_known_model_gets_its_published_values(
    changed, caplog, shape, gating, routing
):
    names = ("block_count", "embedding_length", "expert_count", "vocab_size")
    keys = dict(zip(names, shape, strict=True)) | NO_GROUPS | NO_BETAS

    def config(**more):
        metadata = in_deepseek2(keys | more) | {"tokenizer.ggml.tokens": None}
        return model_config(Checkpoint.open(changed(metadata, {} if gating else NO_BIAS)))

    with caplog.at_level("INFO"):
        found = config(expert_gating_func=gating)
    assert (found["n_group"], found["topk_group"], found["topk_method"]) == routing
    rope, fast = found["rope_parameters"], 1 if shape[2] == 384 else 32
    assert (rope["beta_fast"], rope["beta_slow"]) == (fast, 1)
    assert f"n_group {routing[0]}, topk_group {routing[1]}, beta_fast {fast}" in caplog.text
    with pytest.raises(LoadError, match=r"has no deepseek2\.expert_group_count"):
        config(expert_gating_func=gating, vocab_size=128256)  # someone else's model


@pytest.mark.parametrize(
    ("keys", "tensors", "asked"),
    [
        ({"expert_weights_scale": None}, {}, ["routed_scaling_factor"]),
        ({"expert_weights_scale": 0.0}, {}, ["routed_scaling_factor"]),
        ({"expert_gating_func": None}, {}, ["scoring_func"]),
        (NO_GROUPS, {}, ["n_group", "topk_group"]),
        (NO_GROUPS, NO_BIAS, ["n_group", "topk_group"]),
        (NO_GROUPS | NO_BETAS, {}, ["n_group", "topk_group", "rope_parameters"]),
    ],
)
def test_a_value_that_is_not_certain_is_asked_for(small, changed, keys, tensors, asked):
    path = changed(in_deepseek2(keys), tensors)
    message = refusal(path)
    assert all(f"deepseek2.{key}" in message for key in keys)
    form = json.loads(message.split("--hf-overrides '")[1][:-2].replace("...", "null"))
    assert list(form) == asked

    original = json.loads((small.parent / "source/config.json").read_text())
    if "rope_parameters" in form:
        gaps = {"beta_fast": None, "beta_slow": None}
        assert form["rope_parameters"] == original["rope_parameters"] | gaps
    assert len(weights_of(path, {name: original[name] for name in asked}).experts) == 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", "3"),
        ("block_count", 2**32 - 1),
        ("nextn_predict_layers", 3),
        ("leading_dense_block_count", 3),
        ("context_length", 0),
        ("context_length", 2**32 - 1),
        ("embedding_length", 256.0),
        ("feed_forward_length", [512, 512, 512]),
        ("attention.head_count", 0),
        ("attention.layer_norm_rms_epsilon", -1e-6),
        ("attention.causal", False),
        ("attention.temperature_scale", 0.1),
        ("rope.dimension_count", 192),
        ("rope.freq_base", 0.0),
        ("rope.scale_linear", 2.0),
        ("rope.scaling.type", "linear"),
        ("rope.scaling.type", None),
        ("rope.scaling.factor", 1e9),
        ("rope.scaling.attn_factor", 0.5),
        ("rope.scaling.yarn_attn_factor", 0.5),
        ("rope.scaling.yarn_beta_fast", 0.0),
        ("rope.scaling.yarn_log_multiplier", math.inf),
        ("expert_weights_scale", math.nan),
        ("expert_weights_scale", math.inf),
        ("expert_weights_scale", -2.5),
        ("expert_weights_norm", "false"),
        ("expert_used_count", 0),
        ("expert_used_count", 6),
        ("expert_used_count", True),
        ("expert_gating_func", 1),
        ("expert_gating_func", 3),
        ("expert_group_count", 2),
        ("expert_group_count", 5),
        ("expert_group_count", 6),
    ],
)
def test_an_impossible_value_names_its_key(changed, key, value):
    assert f"deepseek2.{key}" in refusal(changed(in_deepseek2({key: value})))


@pytest.mark.parametrize(("groups", "chosen"), [(4, 0), (4, 5), (8, 1), (3, 2), (None, 1)])
def test_groups_from_which_no_token_can_choose(groups, chosen):
    config = SimpleNamespace(n_routed_experts=16, num_experts_per_tok=4, n_group=4, topk_group=1)
    check_groups(config, "deepseek2")
    config.n_group, config.topk_group = groups, chosen
    with pytest.raises(LoadError, match=f"4 of 16 experts from {chosen} of {groups} equal groups"):
        check_groups(config, "deepseek2")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer.ggml.eos_token_id", 258),
        ("tokenizer.ggml.eos_token_id", None),
        ("tokenizer.ggml.eot_token_id", 258),
        ("tokenizer.ggml.bos_token_id", "256"),
        ("tokenizer.ggml.bos_token_id", None),
        ("tokenizer.ggml.padding_token_id", 2**32 - 1),
        ("tokenizer.ggml.tokens", [1] * 258),
        ("tokenizer.ggml.tokens", ["!"] * 258),
        ("tokenizer.ggml.token_type", [1] * 257),
        ("tokenizer.ggml.merges", ["!!"]),
        ("tokenizer.ggml.merges", ["a b"]),
        ("tokenizer.ggml.pre", ["deepseek-v3"]),
        ("tokenizer.ggml.add_bos_token", "no"),
        ("tokenizer.chat_template", 1),
        ("general.sampling.temp", math.nan),
        ("general.sampling.top_p", 2.0),
    ],
)
def test_an_impossible_tokenizer_names_its_key(changed, tmp_path, key, value):
    with pytest.raises(LoadError, match=key.rpartition(".")[2]):
        folder_of(changed({key: value}), tmp_path)


def test_every_token_that_stops_llama_cpp_ends_an_answer(small, changed, tmp_path):
    tokens = gguf_files.read(small)[0]["tokenizer.ggml.tokens"][:257]
    tokens += ["<other>", "<eos_>", "<eot_>", "<eom_>", "<|im_end|>"]
    keys = {"tokens": tokens, "token_type": [1] * 256 + [3] * 6}
    keys |= {"eos_token_id": 258, "eot_token_id": 259, "eom_token_id": 260}
    path = changed({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    found = transformers.GenerationConfig.from_pretrained(folder_of(path, tmp_path)).eos_token_id
    assert set(found) == llama_cpp.stop_tokens(path) == {258, 259, 260, 261}


def test_named_chat_templates_are_kept_and_are_no_paths(changed, tmp_path):
    templates = {"": "plain", ".tool_use": "with tools", ".../../escaped": "other"}
    path = changed({f"tokenizer.chat_template{name}": text for name, text in templates.items()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(path, tmp_path / "cache"))
    render = partial(
        tokenizer.apply_chat_template, [{"role": "user", "content": ""}], tokenize=False
    )
    assert (render(), render(tools=[{"name": "f"}])) == ("plain", "with tools")
    assert not list(tmp_path.rglob("*escaped*"))


ESCAPES = "\x1b]0;title\x07\n\u202e"


def test_text_from_the_file_stays_short_text(changed, tmp_path):
    long = ESCAPES * 1000
    messages = [
        refusal(changed(architecture=long)),
        refusal(changed({"deepseek2.rope.scaling.type": long})),
        refusal(changed({"deepseek2.block_count": long})),
        refusal(changed({}, {ESCAPES: np.ones(4, np.float32)})),
    ]
    with pytest.raises(LoadError) as error:
        folder_of(changed({"tokenizer.ggml.pre": long}), tmp_path)
    for message in [*messages, str(error.value)]:
        assert message.isprintable() and r"\x1b]0;title" in message and len(message) < 400


@pytest.mark.parametrize("kind", ["tq1_0", "tq2_0"])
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
    many = refusal(shutil.copy(first, tmp_path / "model-00001-of-09999.gguf"))
    assert "model-00009-of-09999.gguf and 9990 more" in many


def test_shards_of_two_versions_of_a_model(small, tmp_path):
    first, second, _ = llama_cpp.split(small, tmp_path / "shards", 20)
    shutil.copy(llama_cpp.split(small, tmp_path / "others", 19)[1], second)
    assert f"is in both {first} and {second}" in refusal(first)


def test_a_folder_stands_for_its_one_model(small, tmp_path):
    shards = llama_cpp.split(small, tmp_path / "Q4_K_M", 20)
    for name in ("config.json", "mmproj-F16.gguf", "imatrix.gguf", "._model.gguf"):
        (tmp_path / name).touch()
    for folder in (shards[0].parent, tmp_path):
        assert is_gguf(folder)
        assert Checkpoint.open(folder).tensors == Checkpoint.open(shards[0]).tensors

    other = shutil.copy(small, tmp_path / "Q8_0.gguf")
    assert refusal(tmp_path).endswith("behind its name: Q4_K_M, Q8_0.")
    named = tmp_path.with_name(f"{tmp_path.name}:q8_0")
    assert is_gguf(named) and Checkpoint.open(named) == Checkpoint.open(other)
    shards[0].unlink()
    assert f"lacks {shards[0].name}" in refusal(shards[0].parent)
    (tmp_path / "model.safetensors").touch()
    assert not is_gguf(tmp_path) and not is_gguf(small.parent / "source")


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
        ({}, {"output_norm.weight": np.ones(256, np.int32)}, "output_norm.weight is I32, which"),
    ],
)
def test_what_does_not_fit_the_model_is_named(changed, keys, tensors, message):
    assert message in refusal(changed(keys, tensors))


def test_another_architecture_is_named(changed):
    assert "architecture is llama, not one of deepseek2," in refusal(changed(architecture="llama"))


def test_another_tokenizer_is_refused_only_where_it_is_needed(changed, tmp_path):
    path = changed({"tokenizer.ggml.pre": "tekken"})
    with pytest.raises(LoadError, match=r"tekken.*--tokenizer"):
        folder_of(path, tmp_path)
    assert (folder_of(path, tmp_path, tokenizer=False) / "config.json").exists()


def test_files_that_differ_in_a_format_get_different_folders(small, tmp_path):
    other = llama_cpp.quantize(small.with_name("f32.gguf"), tmp_path / "other.gguf", "Q8_0")
    folders = [folder_of(path, tmp_path) for path in (small, small, other)]
    assert folders[0] == folders[1] != folders[2]
