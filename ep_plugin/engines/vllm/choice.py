"""Whose expert kernels a layer gets, and why."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from vllm import envs

from ep_plugin.engines.vllm import formats, support
from ep_plugin.options import Options


class Ours(NamedTuple):
    weight_format: str


class Theirs(NamedTuple):
    reason: str


def choose_experts(
    config: Any, options: Options, layer: Any, prefix: str, quant_config: Any, moe: Any
) -> Ours | Theirs:
    """For any checkpoint but a GGUF."""
    insists = options.experts == "plugin"
    if insists:
        support.require_our_experts(config, layer, moe, 'Set "experts": "auto"')
    if not insists and (reason := _why_theirs(config, options, layer, moe)):
        with suppress(formats.ForeignFormat):
            formats.check_one_format(config, prefix, quant_config, moe)
        return Theirs(reason)
    try:
        weight_format = formats.weight_format(prefix, quant_config, moe)
        formats.check_one_format(config, prefix, quant_config, moe)
    except formats.ForeignFormat as error:
        if insists:
            raise
        return Theirs(error.args[0].partition(". ")[0])  # without the mend
    return Ours(weight_format)


def _why_theirs(config: Any, options: Options, layer: Any, moe: Any) -> str | None:
    if options.experts == "engine":
        return "requested"
    if (backend := config.kernel_config.moe_backend) != "auto":
        return f"--moe-backend {backend}"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT"
    if torch.version.hip:
        return "the plugin's are not measured on ROCm"
    lacking = support.what_our_experts_lack(layer, moe)
    return lacking and f"the plugin's lack {lacking}"
