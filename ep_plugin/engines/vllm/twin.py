"""vLLM's side of a trial: its own layer, built as this server would build it, on random weights.

So it has the kernels, the tiles and the padding that the user's settings give. It is built by one
rank alone, and leaves vLLM's process-wide state as it was.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from ep_plugin.engines.vllm.layers import kernels_of
from ep_plugin.engines.vllm.prediction import GATHER
from ep_plugin.experts.timing import Inputs
from ep_plugin.runtime.trial.contest import Peer

# What the constructor takes beside the configurations, and keeps under the same name.
_ARGUMENTS = (
    *("renormalize", "use_grouped_topk", "num_expert_group", "topk_group", "scoring_func"),
    *("custom_routing_function", "routed_scaling_factor", "swiglu_limit"),
)
_SCALE, _E8M0_SCALE = 2.0**-6, 127 - 7  # which about keep a token's size


@contextmanager
def open_twin(
    config: Any, layer: Any, device: torch.device, max_rows: int, decomposed: bool
) -> Iterator[Peer | str]:
    """Of a layer that has no weights yet. With `decomposed`, vLLM passes over the kernels that
    could not follow our transport."""
    moe = copy.deepcopy(layer.moe_config)
    moe.max_num_tokens = max(moe.max_num_tokens, max_rows)
    moe.require_decomposed_backend |= decomposed
    with _apart(device):
        twin = object.__new__(RoutedExperts)  # the class itself would give ours
        try:
            given = (layer.layer_name, layer.params_dtype, moe, layer.quant_config)
            more = {name: getattr(layer, name) for name in _ARGUMENTS}
            twin.__init__(*given, layer.expert_map_manager, **more)
            if twin.quant_method.is_monolithic:
                yield "vLLM's route for themselves, so the two cannot be compared"
                return
            peer = _peer(config, twin, device)
            # As in a step. While a model is built, every call of torch passes through Python.
            with (
                torch._C.DisableTorchFunction(),
                set_default_torch_dtype(torch.float32),
                torch.inference_mode(),
            ):
                yield peer
        finally:
            for parameter in twin.parameters():  # whoever still knows the layer
                parameter.data = parameter.new_empty(0)


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """The other ranks take no part, so a collective must fail, and not wait for them."""
    alone = SimpleNamespace(rank=0, rank_in_group=0, world_size=1)
    groups: dict[str, Any] = {
        name: alone
        for name, group in vars(parallel_state).items()
        if isinstance(group, parallel_state.GroupCoordinator)
    }
    with (
        mock.patch.multiple(parallel_state, **groups),
        mock.patch.object(workspace, "_manager", None),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.no_grad(),
        device,
    ):
        workspace.init_workspace_manager(device)
        yield


def _peer(config: Any, twin: Any, device: torch.device) -> Peer:
    method, moe = twin.quant_method, twin.moe_config
    # The kernels were chosen for the server's parallel mode, and are now built with no transport.
    moe.moe_parallel_config = dataclasses.replace(
        moe.moe_parallel_config, dp_size=1, dp_rank=0, sp_size=1, enable_eplb=False,
        all2all_backend=GATHER,
    )  # fmt: skip
    config = copy.copy(config)
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.data_parallel_size = 1

    random = torch.Generator(device).manual_seed(0)
    for name, parameter in twin.named_parameters():
        _fill(name, parameter.data, random)
    method.process_weights_after_loading(twin)
    twin._ensure_moe_quant_config_init()

    def kernel(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if x.shape[1] < moe.hidden_dim and not method.skip_forward_padding:
            x = F.pad(x, (0, moe.hidden_dim - x.shape[1]))
        ids = ids.to(method.topk_indices_dtype or ids.dtype)
        with set_forward_context(None, config, num_tokens=len(x)):  # Humming's tiles go by it
            result: Tensor = twin.forward_modular(x, weights, ids)
        return result

    name, call = type(kernels_of(method) or method).__name__, kernel
    if "FlashInfer" in name and config.kernel_config.enable_flashinfer_autotune is not False:
        from ep_plugin.engines.vllm.baselines.tuning import autotuned

        call = cast(Any, autotuned(kernel))

    def run(batch: Inputs) -> Tensor:
        return call(batch.x, batch.weights, batch.ids)

    return Peer(name, run)


def _fill(name: str, data: Tensor, random: torch.Generator) -> None:
    """Only the time matters, but zeros would draw less power, and so run at a higher clock."""
    size, device = data.shape[1:], data.device
    if "scale" in name:
        data.fill_(_SCALE if data.is_floating_point() else _E8M0_SCALE)
    elif not name.endswith(("weight", "weight_packed")):
        data.zero_()
    elif data.is_floating_point():
        expert = torch.randn(size, generator=random, dtype=torch.float32, device=device)
        data.copy_(expert.mul_(1 if data.itemsize == 1 else _SCALE).to(data.dtype))
    else:
        codes = data.view(torch.uint8)
        size = codes.shape[1:]
        codes.copy_(torch.randint(256, size, generator=random, dtype=torch.uint8, device=device))
