"""What the plugin reads in a GGUF of DeepSeek V3.2 or V4."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import gguf_files, gguf_sparse

from ep_plugin.checkpoints.gguf.architectures import architecture_of
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.config import model_config
from ep_plugin.checkpoints.gguf.original import original_config
from ep_plugin.checkpoints.gguf.weights import find_weights
from ep_plugin.errors import LoadError

IDS = "blk.0.ffn_gate_tid2eid.weight"
UNUSED = (
    "initializer_range", "num_nextn_predict_layers", "moe_layer_freq", "pretraining_tp",
    "rope_interleave",
)  # fmt: skip


def completed(values):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))


def read(checkpoint):
    return find_weights(checkpoint, completed(model_config(checkpoint)))


@pytest.fixture
def v4(tiny_gguf):
    return Checkpoint.open(tiny_gguf("deepseek4") / "model.gguf")


@pytest.mark.parametrize("name", gguf_sparse.TINY)
def test_the_metadata_gives_the_original_configuration(tiny_gguf, name):
    checkpoint = Checkpoint.open(tiny_gguf(name) / "model.gguf")
    original = original_config(str(tiny_gguf(name) / "dequantized"), architecture_of(checkpoint))
    found, wanted = (completed(values).to_dict() for values in (model_config(checkpoint), original))
    for key in UNUSED:
        wanted.pop(key, None)
        found.pop(key, None)
    wanted["rope_parameters"].get("compress", {}).pop("type", None)  # rope_type's old name
    assert found == wanted
    assert find_weights(checkpoint, completed(original)) == read(checkpoint)


@pytest.mark.parametrize("name", gguf_sparse.TINY)
def test_the_test_files_have_the_weights_of_transformers_model(tiny_gguf, name):
    _, report = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_gguf(name) / "dequantized", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report


def test_a_draft_layer_that_is_only_announced_takes_none_of_the_models(v4):
    wanted = read(v4)
    v4.metadata["deepseek4.nextn_predict_layers"] = 1
    assert read(v4) == wanted
    v4.metadata["deepseek4.block_count"] = 4
    v4.tensors["blk.3.nextn.enorm.weight"] = v4.tensors["output_norm.weight"]
    assert read(v4) == wanted


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.compress_ratios", [0, 4]),
        ("attention.compress_ratios", [0, 4, 64]),
        ("attention.output_group_count", 3),
        ("attention.indexer.top_k", None),
        ("expert_gating_func", 2),
        ("expert_shared_count", 0),
        ("hash_layer_count", 4),
        ("rope.dimension_count", 1024),
        ("swiglu_clamp_exp", [0.0] * 3),
        ("swiglu_clamp_exp", [2.0, 2.0, 7.0]),
        ("swiglu_clamp_shexp", [7.0] * 3),
    ],
)
def test_a_value_that_v4_cannot_have_names_its_key(v4, key, value):
    v4.metadata[f"deepseek4.{key}"] = value
    with pytest.raises(LoadError, match=key):
        read(v4)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.int32(8), "names experts beyond"), (np.int32(-1), "beyond"), (np.float32(1), "be I32")],
)
def test_a_hash_table_must_name_experts(v4, tmp_path, value, message):
    path = gguf_files.write(tmp_path / "ids.gguf", {}, {IDS: np.full((258, 6), value)})
    v4.tensors.update(Checkpoint.open(path).tensors)
    with pytest.raises(LoadError, match=f"{IDS} .*{message}"):
        weights = read(v4)
        list(weights.dequantized(set(weights.plain), torch.float32))
