"""A GGUF through vLLM's arguments and loader: each rank's share, and what is refused."""

import dataclasses
import json
import os
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import gguf_files, gguf_models, serving
from support import hub as hubs
from support.in_vllm import balance, become_worker
from support.processes import Processes, shared_process

from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def start(size, folder, tmp_path, **parallel):
    return Processes(size, set_up, folder / "source", tmp_path, parallel)


def set_up(rank, model, folder, parallel):
    os.environ["VLLM_CACHE_ROOT"] = serving.environment(folder)["VLLM_CACHE_ROOT"]
    return become_worker(rank, model, folder / "store", **parallel)


def configure(worker, path, flag=True, **arguments):
    return dataclasses.replace(worker, model=path).config(flag, **arguments)


def load(worker, config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    no_cache = mock.patch("torch.accelerator.empty_cache")  # as in vLLM's CPU worker
    with set_current_vllm_config(config), no_cache:
        return get_model(vllm_config=config)


def assert_close(got, wanted):
    """On a GPU activations are rounded to 8 bits. A wrong shard is off by more than 1."""
    limit = 0.03 if got.is_cuda else 1e-5
    assert (got.float().cpu() - wanted).norm() <= limit * wanted.norm()


def holds_its_share(worker, path, dequantized, ep):
    """The experts that this rank holds, by layer."""
    from vllm.distributed import tensor_model_parallel_all_gather

    dtype = torch.bfloat16 if worker.device.type == "cuda" else torch.float32
    overrides = gguf_files.what_old_files_lack(dequantized)
    config = configure(worker, path, dtype=dtype, hf_overrides=overrides)
    config.parallel_config.enable_expert_parallel = ep
    with mock.patch("ep_plugin.engines.vllm.gguf.experts._LOADED_AT_ONCE", 200_000):  # in pieces
        model, wanted = load(worker, config), load_file(dequantized / WEIGHTS)
    draw = torch.Generator().manual_seed(0)

    ids = torch.arange(258, device=worker.device)
    assert_close(model.model.embed_tokens(ids), wanted["model.embed_tokens.weight"])
    x = torch.randn(9, 256, generator=draw)
    logits = model.lm_head.quant_method.apply(model.lm_head, x.to(worker.device, dtype))
    assert_close(tensor_model_parallel_all_gather(logits)[:, :258], x @ wanted["lm_head.weight"].T)

    held = []
    for name, layer in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if "_proj" in leaf:
            parts = model.packed_modules_mapping.get(leaf, [leaf])
            dim = int(leaf in ("o_proj", "down_proj"))
            ways = 1 if "_a_proj" in leaf else worker.tp
            shards = [wanted[f"{parent}.{part}.weight"].chunk(ways, dim) for part in parts]
            weight = torch.cat([shard[worker.rank % ways] for shard in shards])
            for tokens in (1, 9):  # on a GPU, a kernel for each
                x = torch.randn(tokens, weight.shape[1], generator=draw)
                got = layer.quant_method.apply(layer, x.to(worker.device, dtype))
                assert_close(got, x @ weight.T)
        elif leaf == "routed_experts":
            held.append(experts_of(worker, layer, parent, wanted, ep))
    return held


def experts_of(worker, layer, prefix, wanted, ep):
    experts = layer.quant_method._experts(layer)
    places = layer.expert_map.tolist() if ep else range(5)
    held = [expert for expert, place in enumerate(places) if place >= 0]
    for role, dim in (("gate", 0), ("up", 0), ("down", 1)):
        matrix = getattr(experts, role)
        assert matrix.data.data_ptr() == layer.get_parameter(f"{role}_blocks").data_ptr()
        assert matrix.num_experts == len(held)
        for expert in held:
            weight = wanted[f"{prefix}.{expert}.{role}_proj.weight"]
            share = weight if ep else weight.chunk(worker.tp, dim)[worker.rank]
            torch.testing.assert_close(matrix.dequantize(places[expert]).cpu(), share)
    return held


def shards_as_vllm_does(worker, folder):
    """Against vLLM's own loader, on the dequantized weights."""
    dtype = torch.bfloat16 if worker.device.type == "cuda" else torch.float32
    model = load(worker, configure(worker, folder / "model.gguf", dtype=dtype))
    stock = load(worker, configure(worker, folder / "dequantized", None, dtype=dtype))
    wanted, compared = load_file(folder / "dequantized" / WEIGHTS), 0
    for name, layer in model.named_modules():
        if name.endswith(("_proj", "lm_head")):
            x = torch.randn(9, layer.input_size_per_partition if "_proj" in name else 256)
            got, expected = (
                own.quant_method.apply(own, x.to(worker.device, dtype), own.bias)
                for own in (layer, stock.get_submodule(name))
            )
            assert_close(got, expected.float().cpu())
            compared += 1
        elif name.endswith("mlp.experts.routed_experts") and dtype == torch.float32:
            experts_of(worker, layer, name.removesuffix(".routed_experts"), wanted, False)
    assert compared >= 7


def holds_redundant_experts(worker, path, dequantized):
    model = load(worker, balance(configure(worker, path), redundant=7))
    wanted = load_file(dequantized / WEIGHTS)
    for runner in model.moe_layers:
        layer = runner.routed_experts
        experts = layer.quant_method._experts(layer)
        for place, expert in enumerate([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 1]][worker.rank]):
            for role in ("gate", "up", "down"):
                weight = wanted[f"{layer.layer_name}.{expert}.{role}_proj.weight"]
                torch.testing.assert_close(getattr(experts, role).dequantize(place).cpu(), weight)


def pickled_configuration(worker, path):
    return pickle.dumps(configure(worker, path))


def loader_for(worker, pickled):
    from vllm.model_executor.model_loader import get_model_loader

    return type(get_model_loader(pickle.loads(pickled).load_config)).__name__


def test_each_rank_holds_its_share(tiny_gguf, in_worker, tmp_path):
    small, old = tiny_gguf("small"), tiny_gguf("old")
    with start(2, small, tmp_path, tp=2) as workers:
        # A worker that is spawned learns of the format from its configuration alone.
        assert workers.run(loader_for, in_worker(pickled_configuration)) == ["GgufLoader"] * 2
        for folder in (small, old):
            files = (folder / "model.gguf", folder / "dequantized")
            assert workers.run(holds_its_share, *files, True) == [[[0, 1, 2]] * 2, [[3, 4]] * 2]
            assert workers.run(holds_its_share, *files, False) == [[[0, 1, 2, 3, 4]] * 2] * 2
        for name in gguf_models.TINY:  # Qwen's has one KV head, which both ranks hold
            workers.run(shards_as_vllm_does, tiny_gguf(name))
        workers.run(holds_redundant_experts, small / "model.gguf", small / "dequantized")


@pytest.fixture(scope="module")
def in_worker(tiny_gguf, tmp_path_factory):
    folder = tiny_gguf("small")

    def start_one():
        return start(1, folder, tmp_path_factory.mktemp("worker"))

    with shared_process(start_one, folder / "model.gguf") as run:
        yield run


def refusal(worker, path, arguments=None, flag=True):
    with pytest.raises(LoadError) as error:
        worker.build_model(configure(worker, path, flag, **arguments or {}))
    return str(error.value)


def without_the_flag(worker, path, folder):
    """vllm-gguf-plugin takes the file as it would alone, with the configuration beside it."""
    shutil.copy(worker.model / "config.json", folder)
    config = configure(worker, shutil.copy(path, folder), None)
    assert type(config.quant_config).__module__.startswith("vllm_gguf_plugin")
    assert (config.model_config.model, config.load_config.load_format) == (str(folder), "gguf")


def test_without_the_flag_a_gguf_is_left_alone(in_worker, tmp_path):
    in_worker(without_the_flag, tmp_path)


def with_own_configuration(worker, path, folder):
    """R1's says FP8."""
    given = json.loads((worker.model / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    changes = {"routed_scaling_factor": 7.0, "quantization_config": fp8}
    (folder / "config.json").write_text(json.dumps(given | changes))
    config = configure(worker, path, hf_config_path=str(folder), tokenizer=str(worker.model))
    assert config.model_config.served_model_name == str(path)
    assert config.model_config.tokenizer == str(worker.model)
    assert load(worker, config).model.layers[1].mlp.routed_scaling_factor == 7


def test_a_configuration_and_a_tokenizer_can_be_named(in_worker, tmp_path):
    in_worker(with_own_configuration, tmp_path)


def with_another_makers_configuration(worker, path, folder, changes, wrapped, model_class):
    given = json.loads((worker.model / "config.json").read_text()) | changes
    given = {name: value for name, value in given.items() if value is not None}
    whole = {"model_type": "kimi_k25", "text_config": given} if wrapped else given
    (folder / "config.json").write_text(json.dumps(whole))
    config = configure(worker, path, hf_config_path=str(folder))
    model, wanted = load(worker, config), load_file(path.parent / "dequantized" / WEIGHTS)
    assert type(model).__name__ == model_class and config.model_config.use_mla

    for name in ("mlp.gate.e_score_correction_bias", "input_layernorm.weight"):
        got = model.get_parameter(f"model.layers.2.{name}")
        torch.testing.assert_close(got.cpu(), wanted[f"model.layers.2.{name}"].to(got.dtype))
    experts = model.model.layers[2].mlp.experts.routed_experts
    assert len(experts_of(worker, experts, "model.layers.2.mlp.experts", wanted, False)) == 5


V3, GLM = "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM"
NO_ROUTING = {"topk_method": None, "scoring_func": None}


@pytest.mark.parametrize(
    ("changes", "wrapped", "model_class"),
    [
        ({"model_type": "kimi_k2"}, False, V3),
        ({"model_type": "kimi_k2"}, True, V3),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, False, V3),
        ({"model_type": "glm4_moe_lite", "architectures": [GLM], **NO_ROUTING}, False, GLM),
    ],
    ids=["kimi", "with-vision", "own-code", "glm"],
)
def test_the_models_own_configuration_is_accepted(
    in_worker, tmp_path, changes, wrapped, model_class
):
    in_worker(with_another_makers_configuration, tmp_path, changes, wrapped, model_class)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot be read"),
        ("[1]", "cannot be read"),
        ('{"architectures": ["Qwen3MoeForCausalLM"]}', "describes ['Qwen3MoeForCausalLM']"),
        ('{"text_config": {"model_type": "mistral4"}}', "describes mistral4"),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(in_worker, tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    assert message in in_worker(refusal, {"hf_config_path": str(tmp_path)})


def tool_call_ids(worker, path, folder):
    from vllm.renderers.chat_utils.tool_call import get_tool_call_id_type
    from vllm.tokenizers import get_tokenizer

    assert get_tool_call_id_type(configure(worker, path).model_config) == "random"
    kimi = gguf_files.change(path, folder / "kimi.gguf", {"tokenizer.ggml.pre": "kimi-k2"})
    config = configure(worker, kimi)
    assert get_tool_call_id_type(config.model_config) == "kimi_k2"
    assert get_tokenizer(config.model_config.tokenizer).encode("Hi!!") == [256, 39, 72, 255]
    assert type(load(worker, config)).__name__ == V3 and config.model_config.use_mla


def test_kimi_gets_its_own_tool_call_ids(in_worker, tmp_path):
    in_worker(tool_call_ids, tmp_path)


def stops_and_sampling(worker, path, folder):
    from vllm import SamplingParams

    keys = {"tokenizer.ggml.eot_token_id": 250, "tokenizer.ggml.eom_token_id": 251}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95}
    path = gguf_files.change(path, folder / "model.gguf", keys)

    def found(**arguments):
        model, request = configure(worker, path, **arguments).model_config, SamplingParams()
        request.update_from_generation_config(model.try_get_generation_config(), 257)
        return set(request.stop_token_ids), model.get_diff_sampling_param()

    own = {"temperature": 0.6, "top_p": 0.95}
    assert found() == ({250, 251}, own)
    assert found(generation_config="vllm") == ({250, 251}, {})
    shutil.copy(worker.model / "config.json", folder)
    assert found(hf_config_path=str(folder / "config.json")) == ({250, 251}, own)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 257], "top_k": 9}')
    assert found(hf_config_path=str(folder)) == ({7}, {"top_k": 9})


def test_the_files_stop_tokens_and_sampling_reach_a_request(in_worker, tmp_path):
    in_worker(stops_and_sampling, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"speculative_config": {"method": "mtp"}}, "speculative decoding with mtp beside a GGUF"),
        ({"spec_model": "draft"}, "speculative decoding with a draft model"),
        ({"quantization": "fp8"}, "--quantization fp8 for a GGUF"),
        ({"load_format": "dummy"}, "--load-format dummy for a GGUF"),
        ({"hf_overrides": {"n_group": "1"}}, "'n_group' with value '1'"),
        ({"hf_overrides": {"num_hidden_layers": 4}}, "has no tensor blk.3.attn_norm.weight"),
    ],
)
def test_arguments_that_do_not_fit_a_gguf(in_worker, arguments, message):
    assert message in in_worker(refusal, arguments)


def without_groups(worker, path, folder):
    names = ("group_count", "group_used_count", "weights_scale")
    keys = {f"deepseek2.expert_{name}": None for name in names}
    path = gguf_files.change(path, folder / "ungrouped.gguf", keys)
    assert """'{"routed_scaling_factor": ..., "n_group": ...,""" in refusal(worker, path)
    given = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 16}
    assert "from 1 of 2 equal" in refusal(worker, path, {"hf_overrides": given | {"n_group": 2}})
    config = configure(worker, path, hf_overrides=given).model_config.hf_config
    assert {name: getattr(config, name) for name in given} == given


def test_what_the_file_lacks_must_be_given(in_worker, tmp_path):
    in_worker(without_groups, tmp_path)


def without_shared_experts(worker, path, folder):
    """The model is built from a pickled configuration, as in a worker."""
    shared = {name: None for name in gguf_files.read(path)[1] if "shexp" in name}
    changed = folder / "unshared.gguf"
    gguf_files.change(path, changed, {"deepseek2.expert_shared_count": 0}, shared)
    config = pickle.loads(pickle.dumps(configure(worker, changed)))
    assert config.compile_factors() != configure(worker, path).compile_factors()
    moe = load(worker, config).model.layers[1].mlp
    assert moe.shared_experts is None
    wanted, layer = load_file(path.parent / "dequantized" / WEIGHTS), moe.experts.routed_experts
    assert len(experts_of(worker, layer, "model.layers.1.mlp.experts", wanted, False)) == 5


def test_sigmoid_gating_without_shared_experts_loads(in_worker, tmp_path):
    in_worker(without_shared_experts, tmp_path)


def on_a_host_without_the_folder(worker, path):
    from vllm.tokenizers import get_tokenizer

    config = configure(worker, path)
    pickled = pickle.dumps(config)
    shutil.rmtree(os.environ["VLLM_CACHE_ROOT"])
    model = pickle.loads(pickled).model_config
    assert get_tokenizer(model.tokenizer).encode("Hi!!") == [256, 39, 72, 255]
    assert model.try_get_generation_config()["eos_token_id"] == [257]


def test_a_worker_gets_the_folder_with_its_configuration(in_worker):
    in_worker(on_a_host_without_the_folder)


def from_the_hub(worker, path, folder):
    from ep_plugin.engines.vllm.dry_run import arguments as doctor
    from ep_plugin.options import Options

    integers = {"blk.2.ffn_up_exps.weight": np.zeros((5, 512, 256), np.int8)}
    files = {
        "T-Q4_K_M.gguf": path,
        "T-I8.gguf": gguf_files.change(path, folder / "b", {}, integers),
    }
    name = f"{hubs.REPOSITORY}:Q4_K_M"
    given = {"revision": "v1", "download_dir": str(folder / "mine"), "hf_token": "made-up"}
    with hubs.serve({"v1": files}, folder / "hub", "made-up") as hub:
        assert "ffn_up_exps.weight is I8" in refusal(worker, f"{hubs.REPOSITORY}:I8", given)
        assert "with -tp 4" in refusal(worker, name, given | {"tensor_parallel_size": 4})
        words = ["serve", name, "--revision=v1", "--hf-token=made-up"]
        assert doctor.make_config(doctor.parse(words).args, Options(), None).quant_config.weights
        assert not hub.downloaded
        assert configure(worker, name, **given).model_config.served_model_name == name
        assert hub.downloaded == ["T-Q4_K_M.gguf"]
        with hubs.offline():
            with pytest.raises(ValueError, match="Repo id must") as error:
                configure(worker, name, None, **given)
            assert "get_model_path" in [entry.name for entry in error.traceback]
            config = configure(worker, name, **given)
    assert config.model_config.served_model_name == name
    layer = load(worker, config).model.layers[1].mlp.experts.routed_experts
    wanted = load_file(path.parent / "dequantized" / WEIGHTS)
    assert len(experts_of(worker, layer, "model.layers.1.mlp.experts", wanted, False)) == 5


def test_a_file_on_the_hub_is_checked_then_downloaded_then_found_offline(in_worker, tmp_path):
    in_worker(from_the_hub, tmp_path)


def unusable_cache(worker, path):
    with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(path)):
        assert "Not a directory. Set VLLM_CACHE_ROOT" in refusal(worker, path)


def without_a_package(worker, path):
    for package in ("gguf", "vllm_gguf_plugin"):
        with mock.patch.dict("sys.modules", {package: None}):
            message = refusal(worker, path)
        assert f"needs {package.replace('_', '-')}." in message
        assert "pip install --no-deps vllm-gguf-plugin" in message


def not_a_file(worker, path):
    for name in ("absent.gguf", "DeepSeek-R1-GGUF:UD-Q4_K_XL"):
        assert "Give the path of a GGUF file" in refusal(worker, path.with_name(name))


def changed_kernels(worker, path):
    with mock.patch("vllm_gguf_plugin.quantization.linear._fused_mul_mat_gguf", lambda w, x: 0):
        assert "_fused_mul_mat_gguf now takes (w, x)" in refusal(worker, path)


def tp_that_cuts_a_block(worker, path):
    message = refusal(worker, path, {"tensor_parallel_size": 4})
    assert "K blocks of tensor blk.1.ffn_down_exps.weight with -tp 4" in message
    assert "choose -tp from [1, 2]" in message
    both = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    assert "choose -tp x -dp x -pcp from [1, 2]" in refusal(worker, path, both)
    configure(worker, path, enable_expert_parallel=True, **both)


def grouped_mmid_settings(worker, path):
    from ep_plugin.engines.vllm.support import resolve_grouped_mmid
    from ep_plugin.ops.device import Device
    from ep_plugin.options import Options

    def setting(option, variable):
        with mock.patch.dict(os.environ, EP_PLUGIN_MMID_GROUPED=variable):
            model = worker.build_model(configure(worker, path, {"grouped_mmid": option}))
        layer = model.model.layers[1].mlp.experts.routed_experts
        return layer.quant_method._experts(layer).grouped_mmid

    assert [setting("off", ""), setting("off", "1"), setting("auto", "0")] == ["off", "on", "off"]
    with pytest.raises(LoadError, match="EP_PLUGIN_MMID_GROUPED is 'yes'"):
        setting("auto", "yes")

    volta = mock.patch("ep_plugin.engines.vllm.support.describe", lambda _: Device("", "sm_70"))
    with volta, mock.patch.dict(os.environ, EP_PLUGIN_MMID_GROUPED=""):
        assert resolve_grouped_mmid(Options(), torch.device("cuda")) == "auto"
        with pytest.raises(LoadError, match=r"not sm_70. Leave grouped_mmid at"):
            resolve_grouped_mmid(Options(grouped_mmid="on"), torch.device("cuda"))


@pytest.mark.parametrize(
    "case",
    [
        unusable_cache,
        without_a_package,
        not_a_file,
        changed_kernels,
        tp_that_cuts_a_block,
        grouped_mmid_settings,
    ],
)
def test_what_cannot_run_stops_the_load(in_worker, case):
    in_worker(case)
