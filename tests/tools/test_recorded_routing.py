"""The shipped trace, and both ways of recording one, against transformers' routers."""

import numpy as np
import pytest
import torch
from support import commands, granite, serving

from ep_plugin.tools.workloads.traces import RECORDINGS

transformers = pytest.importorskip("transformers")

TEXTS = ["Each token chooses two of eight experts. " * 4, "So does this one."]
# The recipe of docs/commands.md, on a small engine and for the prompts alone.
WITH_VLLM = """
import sys, numpy, vllm

MODEL, trace, *prompts = sys.argv[1:]
small = dict(max_model_len=256, gpu_memory_utilization=0.05, kv_cache_memory_bytes=128 << 20)
llm = vllm.LLM(MODEL, enable_return_routed_experts=True, enforce_eager=True, **small)
outputs = llm.generate(prompts, vllm.SamplingParams(max_tokens=1))
numpy.save(trace, numpy.concatenate([o.outputs[0].routed_experts for o in outputs]))
"""


def chosen(model, tokens):
    """[tokens, layers, topk], from each router's logits."""
    logits = []
    routers = [layer.block_sparse_moe.router for layer in model.model.layers]
    hooks = [
        router.register_forward_pre_hook(lambda router, x: logits.append(x[0] @ router.weight.T))
        for router in routers
    ]
    model.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(logits, dim=1).topk(model.config.num_experts_per_tok).indices.numpy()


def share_equal(recorded, wanted):
    """Of the sets of experts. A near tie may fall otherwise on another processor."""
    assert recorded.shape == wanted.shape
    return (np.sort(recorded) == np.sort(wanted)).all(-1).mean()


@pytest.mark.slow
def test_the_shipped_trace_is_the_models_routing_of_the_sample():
    """Every layer at the start of the text, and the first two layers over all of it."""
    recording, tokens, model = RECORDINGS["granite"], granite.sample_tokens(), granite.load()
    ids = np.load(recording.path)
    assert ids.shape == (len(tokens), granite.LAYERS, recording.topk)
    assert recording.source == granite.NAME
    assert recording.num_experts == model.config.num_local_experts
    assert share_equal(ids[:128], chosen(model, tokens[:128])) > 0.999
    del model.model.layers[2:]
    assert share_equal(ids[:, :2], chosen(model, tokens)) > 0.999


@pytest.fixture
def small(tmp_path):
    """The folder of a small random model, and its routing of TEXTS."""
    from integration.demo.tiny_model import write_tokenizer

    torch.manual_seed(0)
    sizes = dict(vocab_size=258, hidden_size=256, intermediate_size=128, num_hidden_layers=3)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=2)
    config = transformers.GraniteMoeConfig(**sizes, attention_multiplier=0.125)
    model = transformers.GraniteMoeForCausalLM(config).requires_grad_(False)
    model.save_pretrained(folder := tmp_path / "model")
    write_tokenizer(folder)
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    return folder, np.concatenate([chosen(model, encode(text)) for text in TEXTS])


def test_the_script_records_what_the_routers_chose(small):
    from integration.record_routing import record

    folder, wanted = small
    ids = record(str(folder), TEXTS)
    assert ids.dtype == np.uint8 and share_equal(ids, wanted) > 0.99


@pytest.mark.gpu
@pytest.mark.vllm
def test_vllm_records_what_the_routers_chose(small, tmp_path):
    """It computes in 16 bits. Its CPU model runner refuses to record."""
    folder, wanted = small
    script = ("-c", WITH_VLLM, folder, tmp_path / "trace.npy", *TEXTS)
    with commands.started(*script, **serving.environment(tmp_path)) as process:
        outcome = commands.finish(process)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert share_equal(np.load(tmp_path / "trace.npy"), wanted) > 0.9
