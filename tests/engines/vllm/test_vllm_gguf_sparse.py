"""vLLM's CUDA models of DeepSeek V3.2 and V4 get from a GGUF what its own loader gives them from
the dequantized checkpoint. A CPU can build and fill them, though it cannot run their attention."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import serving
from support.in_vllm import become_worker
from support.processes import Processes, shared_process

from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
CLASSES = {
    "deepseek32": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "deepseek4": "vllm.models.deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
}
ROLES = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}


def set_up(rank, model, folder):
    os.environ["VLLM_CACHE_ROOT"] = serving.environment(folder)["VLLM_CACHE_ROOT"]
    return become_worker(rank, model, folder / "store")


@pytest.fixture(scope="module")
def in_worker(tiny_gguf, tmp_path_factory):
    def start():
        source = tiny_gguf("deepseek32") / "source"
        return Processes(1, set_up, source, tmp_path_factory.mktemp("worker"))

    with shared_process(start) as run:
        yield run


@contextmanager
def as_on_hopper(worker):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def without_kernels(attention, kv_b_proj, **_):
        torch.nn.Module.__init__(attention)
        attention.kv_b_proj, attention.kv_cache_dtype = kv_b_proj, "auto"
        attention.use_shardq = attention.use_pcp = False

    patches = [
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.Event"),
        mock.patch.object(
            current_platform, "get_device_capability", lambda: DeviceCapability(9, 0)
        ),
        mock.patch.object(MLAAttention, "__init__", without_kernels),
    ]
    with ExitStack() as stack:
        for patch in patches if worker.device.type == "cpu" else ():
            stack.enter_context(patch)
        yield


def build(worker, architecture, path, flag, **arguments):
    from vllm.model_executor.model_loader.utils import configure_quant_config

    model_class = resolve_name(CLASSES[architecture])
    config = replace(worker, model=path).config(flag, **arguments)
    config.kernel_config.enable_jit_warmup = False
    if config.quant_config:
        configure_quant_config(config.quant_config, model_class)
    with as_on_hopper(worker), worker.building(config):
        return config, model_class(vllm_config=config)


def load(worker, architecture, folder):
    from vllm.model_executor.model_loader import get_model_loader

    config, ours = build(worker, architecture, folder / "model.gguf", True)
    loader = get_model_loader(config.load_config)
    loader._weights = config.quant_config.weights  # load_model() would also prepare the attention
    loader.load_weights(ours, config.model_config)
    return config, ours


def is_filled_as_by_vllm(worker, architecture, folder):
    import gguf

    from ep_plugin.checkpoints.gguf.checkpoint import dequantize

    config, ours = load(worker, architecture, folder)
    tensors = load_file(folder / "dequantized" / WEIGHTS)
    _, stock = build(worker, architecture, folder / "dequantized", None)
    stock.load_weights((name, t) for name, t in tensors.items() if ".experts." not in name)

    found = {name: p.cpu() for name, p in ours.named_parameters() if "blocks" not in name}
    packed = set()
    for name, layer in ours.named_modules():
        if parts := getattr(getattr(layer, "quant_method", None), "_parts", None):
            blocks = [(p.weight(layer).cpu(), gguf.GGMLQuantizationType(p.type)) for p in parts]
            rows = [dequantize(data.numpy(), kind, torch.bfloat16) for data, kind in blocks]
            found[f"{name}.weight"] = torch.cat(rows)
            packed.add(name.rpartition(".")[2])
        elif name.endswith(".routed_experts"):
            experts, prefix = layer.quant_method._experts(layer), layer.layer_name
            for role, (v3_name, v4_name) in ROLES.items():
                wanted = tensors.get(f"{prefix}.5.{v3_name}.weight")
                if wanted is None:
                    wanted = tensors[f"{prefix.removeprefix('model.')}.5.{v4_name}.weight"]
                torch.testing.assert_close(getattr(experts, role).dequantize(5).cpu(), wanted)
    wanted = {name: p.cpu() for name, p in stock.named_parameters() if "routed_" not in name}
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert packed >= {"embed_tokens", "wq_b", "gate_up_proj", "down_proj"}
    return config.model_config.tokenizer_mode


@pytest.mark.parametrize(
    ("architecture", "chat"), [("deepseek32", "deepseek_v32"), ("deepseek4", "deepseek_v4")]
)
def test_every_parameter_is_filled_as_by_vllms_loader(in_worker, tiny_gguf, architecture, chat):
    assert in_worker(is_filled_as_by_vllm, architecture, tiny_gguf(architecture)) == chat


def without_attention(worker, folder):
    import transformers
    from support import v4_streams
    from vllm.forward_context import set_forward_context

    v4_streams.install()
    config, ours = load(worker, "deepseek4", folder)
    exact = transformers.AutoModel.from_pretrained(folder / "dequantized", dtype=torch.float32)
    for mine, theirs in zip(ours.model.layers, exact.layers, strict=True):
        mine.attn = torch.nn.Identity()
        mine.attn.forward = lambda positions, x, _: torch.zeros_like(x)
        theirs.self_attn.register_forward_hook(lambda _, __, out: (0 * out[0], *out[1:]))
    routers = mock.patch.multiple(
        "vllm.model_executor.layers.fused_moe.router.cpu_router",
        hash_topk_cpu=v4_streams.by_hash,
        biased_topk_cpu=v4_streams.by_score,
    )
    tokens = torch.arange(23, device=worker.device)
    with routers, torch.no_grad():
        with worker.building(config):
            for module in ours.modules():
                if method := getattr(module, "quant_method", None):
                    method.process_weights_after_loading(module)
            ours.process_weights_after_loading()
        with set_forward_context(None, config, len(tokens)):
            got = ours(tokens, tokens).cpu()
        wanted = exact(tokens[None].cpu()).last_hidden_state[0]
    # Rounding may send a token whose scores nearly tie to another expert.
    return ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).quantile(0.8).item()


def test_v4_agrees_with_transformers_but_for_its_attention(in_worker, tiny_gguf):
    limit = 0.06 if torch.cuda.is_available() else 0.012  # a GPU quantizes the activations
    error = in_worker(without_attention, tiny_gguf("deepseek4"))
    print(error)
    assert error < limit


def with_mega_moe(worker, path):
    with pytest.raises(LoadError, match="run a GGUF, and they do not work with --moe-backend"):
        build(worker, "deepseek4", path, True, moe_backend="deep_gemm_mega_moe")


def test_experts_of_v4s_own_class_are_refused(in_worker, tiny_gguf):
    """No layer of the plugin's would be built, and nothing would load them."""
    in_worker(with_mega_moe, tiny_gguf("deepseek4") / "model.gguf")
