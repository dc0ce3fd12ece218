"""What a dry run has in place of the other ranks, the weights, and a GPU that is not here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partialmethod
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm import _aiter_ops
from vllm.config import ReasoningConfig
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import expert_map_manager as maps
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from ep_plugin.engines.vllm import formats
from ep_plugin.tuning.gpus import Gpu

_ASSUMED_BATCH = (8192, 1024)  # tokens and requests; vLLM's defaults go by the GPU's memory
_AITER_SWITCHES = ("is_fused_moe_enabled", "is_fusion_moe_shared_experts_enabled")

stock_method = RoutedExperts._get_quant_method


class Weightless(FusedMoEMethodBase):
    """For each of vLLM's own methods, which choose their kernels with the ranks set up."""

    supports_eplb, is_monolithic = True, False

    def maybe_roundup_sizes(self, hidden: int, inner: int, *args: Any) -> tuple[int, int]:
        return hidden, inner

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """A dry run has none."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """No kernel is built."""


class _Group(parallel_state.GroupCoordinator):
    """As its first rank knows it. It connects to nothing."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.world_size, self.ranks, self.device = size, list(range(size)), device
        self.rank = self.local_rank = self.rank_in_group = 0
        self.cpu_group = self.device_group = SimpleNamespace(size=lambda: size, rank=lambda: 0)
        self.device_communicator, self.unique_name = None, "dry_run"


@contextmanager
def front_end(other_gpu: Gpu | None) -> Iterator[None]:
    """The host has enough GPUs, and no tokenizer is fetched. For `other_gpu`, the CPU's platform
    leaves the settings as they are, and allows what the platforms of GPUs allow."""
    answers: dict[str, object] = {"device_count": 1 << 16}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ReasoningConfig, "initialize_token_ids"))
        if other_gpu:
            allowed = ("supports_eplb", "is_sleep_mode_available", "is_cumem_allocator_available")
            answers |= dict.fromkeys(allowed, True) | {"check_and_update_config": None}
            answers["uses_standalone_cpu_model_runner"] = False
            sizes = [{UsageContext.OPENAI_API_SERVER: size} for size in _ASSUMED_BATCH]
            stack.enter_context(_answer(EngineArgs, "get_batch_defaults", sizes))
        for name, value in answers.items():
            stack.enter_context(_answer(type(current_platform), name, value))
        yield


@contextmanager
def first_rank(config: Any, other_gpu: Gpu | None) -> Iterator[None]:
    """It has the layers of all pipeline stages, and downloads nothing."""
    parallel = config.parallel_config
    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    pcp, dcp = parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
    sizes = {"TP": tp, "ETP": tp, "DP": dp, "PCP": pcp, "DCP": dcp, "PP": 1}
    sizes |= dict.fromkeys(("WORLD", "EP", "EPLB"), dp * pcp * tp)
    groups = {f"_{name}": _Group(n, config.device_config.device) for name, n in sizes.items()}
    make_map = maps.ExpertMapManager.__init__

    def make_real_map(*args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            make_map(*args, **kwargs)

    with (
        mock.patch.multiple(parallel_state, _NODE_COUNT=parallel.nnodes, **groups),
        mock.patch.object(RoutedExperts, "_get_quant_method", lambda *a: Weightless(a[-1])),
        mock.patch.object(maps.ExpertMapManager, "__init__", make_real_map),
        mock.patch.object(maps, "init_aiter_topK_meta_data"),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        _layers_on(other_gpu, config.quant_config) if other_gpu else nullcontext(),
    ):
        yield


@contextmanager
def _layers_on(gpu: Gpu, quant_config: Any) -> Iterator[None]:
    """The CPU lacks many of the kernels that the layers around the experts would choose."""
    patches: list[Any] = [
        mock.patch.object(a, "__init__", _empty_module) for a in (Attention, MLAAttention)
    ]
    patches.append(mock.patch("torch.cuda.Event"))
    if quant_config:
        kind = type(quant_config)
        for_experts = partialmethod(_only_experts_quantized, kind.get_quant_method)
        patches.append(mock.patch.object(kind, "get_quant_method", for_experts))
    if gpu.is_amd:
        aiter = _aiter_ops.rocm_aiter_ops
        with _answer(_aiter_ops, "is_aiter_found_and_supported", gpu.arch >= "gfx942"):
            patches += [_answer(aiter, name, getattr(aiter, name)()) for name in _AITER_SWITCHES]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


@contextmanager
def device(config: Any, other_gpu: Gpu | None) -> Iterator[None]:
    """What the plugin's decisions ask about the device is answered for `other_gpu`."""
    with ExitStack() as stack:
        if other_gpu:
            hip = "assumed" if other_gpu.is_amd else None
            stack.enter_context(mock.patch.object(config.device_config, "device_type", "cuda"))
            stack.enter_context(mock.patch.object(torch.version, "hip", hip))
            stack.enter_context(_answer(formats, "describe", other_gpu))
        yield


def _empty_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    torch.nn.Module.__init__(module)


def _only_experts_quantized(config: Any, stock: Any, layer: Any, prefix: str) -> Any:
    if isinstance(layer, RoutedExperts):
        return stock(config, layer, prefix)
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _answer(owner: object, function: str, value: object) -> Any:
    return mock.patch.object(owner, function, mock.Mock(return_value=value), create=True)
