"""Describes one of vLLM's layers to a trial."""

import logging
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode

from ep_plugin.engines.vllm import parts
from ep_plugin.engines.vllm.layers import capacity_of, shape_of
from ep_plugin.engines.vllm.prediction import asks_for_our_transport
from ep_plugin.engines.vllm.schemes import Scheme
from ep_plugin.engines.vllm.twin import open_twin
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.formats import WeightFormat
from ep_plugin.ops.device import describe
from ep_plugin.ops.wire import encoding_of
from ep_plugin.options import Options
from ep_plugin.runtime.trial.case import Case
from ep_plugin.runtime.trial.chooser import Choice
from ep_plugin.runtime.trial.contest import run_trial
from ep_plugin.runtime.trial.verdict import Verdict, row_counts

logger = logging.getLogger(__name__)


def measure(
    config: Any, options: Options, layer: Any, ours: WeightFormat | Scheme, why: str
) -> Choice:
    """For a layer that has no weights yet, and `why` it needs a trial. It waits only for the rank
    that measures."""
    state, moe = state_of(config), layer.moe_config
    device = torch.empty(0, device=moe.device).device
    gathers = state.why_vllm_gathers(options) is not None
    dispatches = moe.moe_parallel_config.use_all2all_kernels and not gathers
    format = ours.format if isinstance(ours, Scheme) else ours
    inner, own = moe.intermediate_size_per_partition, layer._expert_map
    places = range(moe.num_experts) if own is None else own.tolist()[: moe.num_experts]

    shape = shape_of(moe, capacity_of(moe, dispatches, gathers))
    tiles = state.runtime(options).foresee_tiles(shape, device, dispatches, format, inner, places)
    shape = replace(shape, capacity=shape.capacity * (moe.ep_size if dispatches else 1))
    if dispatches:
        lossless = options.wire == "auto" and format.activations == "fp8"
        encoding = encoding_of("fp8" if lossless else options.wire, describe(device).fp8)
        shape = replace(shape, encoding=encoding)
    has_graphs = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    case = Case(
        shape, format, inner, tuple(places), row_counts(moe.dp_size, shape.capacity),
        has_graphs * (moe.max_capture_size or 0) * moe.dp_size, moe.swiglu_limit, tiles,
        dispatches,
    )  # fmt: skip
    decomposed = asks_for_our_transport(options) and parts.wraps_vllms_experts(config, gathers)

    def trial() -> Verdict:
        if device.type == "cuda" and config.model_config.enable_cumem_allocator:
            reason = "sleep mode's allocator would keep a trial's memory, so start once without it"
            return Verdict(False, reason, lasting=False)
        logger.info("ep-plugin: timing the plugin's experts against vLLM's, as %s.", why)
        twin = partial(open_twin, config, layer, device, max(case.rows), decomposed)
        # In a context of its own, vLLM's kernels do not sign up for the server's warm-up.
        return Context().run(run_trial, case, device, twin)

    peer = {
        "model": f"{config.model_config.hf_text_config.model_type}, {moe.routing_method}",
        "ranks": f"TP {moe.tp_size}, EP {moe.ep_size}, DP {moe.dp_size}, decomposed {decomposed}",
        "quantization": _quantization(layer.quant_config, ours),
        "FlashInfer's tuner": str(config.kernel_config.enable_flashinfer_autotune),
    }
    return state.runtime(options).chooser.choose(case, peer, trial)


def _quantization(quant_config: Any, ours: WeightFormat | Scheme) -> str:
    name = "none" if quant_config is None else str(quant_config.get_name())
    if not isinstance(ours, Scheme):
        return name
    return f"{name}, {type(ours.method).__name__}, coarser activations {ours.coarser_activations}"
