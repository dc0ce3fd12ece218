"""Whose expert kernels a layer gets, and why."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from vllm import envs

from ep_plugin.engines.vllm import formats, support
from ep_plugin.engines.vllm.prediction import why_engine
from ep_plugin.formats import WeightFormat
from ep_plugin.options import Options


class Ours(NamedTuple):
    weight_format: WeightFormat


class Theirs(NamedTuple):
    reason: str


def choose_experts(
    config: Any, options: Options, layer: Any, prefix: str, quant_config: Any, moe: Any
) -> Ours | Theirs:
    """For any checkpoint but a GGUF."""
    insists = options.experts == "plugin"
    if insists:
        support.require_our_experts(config, layer, moe, 'Set "experts": "auto"')
    lacking, backend = support.what_our_experts_lack(layer, moe), config.kernel_config.moe_backend
    on_rocm = bool(torch.version.hip)
    if reason := why_engine(options, on_rocm, lacking, envs.VLLM_BATCH_INVARIANT, backend):
        with suppress(formats.ForeignFormat):
            formats.check_one_format(config, prefix, quant_config, moe)
        return Theirs(reason)
    try:
        weight_format = formats.weight_format(prefix, quant_config, moe)
        formats.check_one_format(config, prefix, quant_config, moe)
    except formats.ForeignFormat as error:
        if insists:
            raise
        return Theirs(error.args[0].partition(". ")[0])  # without the fix
    return Ours(weight_format)
