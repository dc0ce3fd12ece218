"""The tested releases of vLLM, and all that differs between them.

A difference is told by what vLLM's code has, because a nightly build's number does not say. When a
series leaves SERIES, its branches here go too.
"""

import inspect
import re
from collections.abc import Iterable
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

SERIES = ("0.35", "0.36")


_ON_DEEPSEEK_V2S_LAYERS = re.compile(
    r"Deepseek(V2|V3)?ForCausalLM|DeepseekV3Bidirectional|KimiVL|KimiK25|MistralLarge3|UnlimitedOCR"
)


def guesses_sequence_parallelism(architectures: Iterable[str]) -> bool:
    """0.35's DeepSeek tells by the row count whether a batch is split over the TP ranks, which is
    wrong for a batch of one. From 0.36 on the model tells each layer."""
    if not any(map(_ON_DEEPSEEK_V2S_LAYERS.match, architectures)):
        return False
    forward = "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer.forward"
    return not _takes(resolve_name(forward), "input_is_sequence_parallel")


def eplb_moves_experts(parallel: Any) -> bool:
    """From 0.36 on, `rebalance: false` keeps the redundant experts and never moves any."""
    return bool(parallel.enable_eplb and getattr(parallel.eplb_config, "rebalance", True))


def eplb_has_a_plan(parallel: Any) -> bool:
    """From 0.36 on, `initial_placement` names a file that says which expert each place holds."""
    return getattr(parallel.eplb_config, "initial_placement", None) is not None


def exports_its_weights(config: Any) -> bool:
    sharing = getattr(config, "model_share_config", None)  # new in 0.36
    return bool(sharing and sharing.export)


def repack_mxfp4(backend: Any, kernels: type, moe: Any, *weights: Any) -> Any:
    """w13, w2 and the scales of each, as those kernels read them. From 0.36 on their class does
    the work, and reads the layer's configuration."""
    oracle = "vllm.model_executor.layers.fused_moe.oracle.mxfp4"
    convert = resolve_name(f"{oracle}:convert_weight_to_mxfp4_moe_kernel_format")
    layer = SimpleNamespace(params_dtype=moe.in_dtype, moe_config=moe)
    if _takes(convert, "experts_cls"):
        return convert(backend, kernels, layer, *weights)
    return convert(backend, layer, *weights)


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters
