"""vLLM's own expert kernels, built as its server builds them, for `bench experts --peers`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.worker.workspace import init_workspace_manager

from ep_plugin.engines.vllm.baselines import direct
from ep_plugin.engines.vllm.baselines.case import Case, Kernel
from ep_plugin.engines.vllm.baselines.mega import mega_moe
from ep_plugin.engines.vllm.baselines.methods import by_method, default_kernels
from ep_plugin.engines.vllm.baselines.tuning import TileSearch, autotuned
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import GgufFormat

Baselines = dict[str, Kernel | str]  # a text says why that baseline is absent

_HUMMING = "HummingExperts with FP8 activations"
# Our names for the classes of vLLM's whose names start so.
_FAMILIES = {"Humming": _HUMMING, "TritonOrDeepGemm": "DeepGemmExperts", "Aiter": "AiterExperts"}


@contextmanager
def open_baselines(
    device: torch.device, topk: int, max_tokens: int
) -> Iterator[Callable[[Experts, Sequence[Tensor], Sequence[Tensor]], Baselines]]:
    """Gives the baselines of some experts, from their w13 and w2 and the scales of those.

    The name of the one that vLLM would choose here ends in " (default)". Each must be called once
    with a token count before it is captured with it, because some then tune themselves.
    They share a workspace, which moves when it grows. So a graph of theirs must be captured
    after all have run at its size, and must not outlive a larger call.
    """
    with set_current_vllm_config(VllmConfig()):
        init_workspace_manager(device)
        yield partial(_baselines, TileSearch(), topk, max_tokens)


def _baselines(
    search: TileSearch,
    topk: int,
    max_tokens: int,
    experts: Experts,
    stored: Sequence[Tensor],
    scales: Sequence[Tensor],
) -> Baselines:
    case = Case(topk, max_tokens, experts, stored, scales)
    if isinstance(experts.gate.weight_format, GgufFormat):
        return {"vllm-gguf-plugin": direct.gguf(case)}
    builders = _builders(search, case)
    if default := default_kernels(case):
        default = next((own for its, own in _FAMILIES.items() if default.startswith(its)), default)
        builders.setdefault(default, lambda: by_method(case, "auto"))
    return {
        f"{name} (default)" if name == default else name: _if_it_fits(build)
        for name, build in builders.items()
    }


def _builders(search: TileSearch, case: Case) -> dict[str, Callable[[], Kernel | str]]:
    found: dict[str, Callable[[], Kernel | str]] = {}
    if not case.is_mxfp4:
        found["TritonExperts"] = partial(direct.triton, case)
        found["TritonExperts with tuned tiles"] = lambda: search.tuned(case, direct.triton(case))
    if case.experts.gate.device_info.is_amd:
        return found | {"AiterExperts": partial(direct.aiter, case)}
    if case.is_mxfp4:
        found[_HUMMING] = partial(by_method, case, "humming")
        found["HummingExperts with BF16 activations"] = partial(by_method, case, "humming", False)
        found["MarlinExperts"] = partial(by_method, case, "marlin", False)
    elif case.scales:
        found["DeepGemmExperts"] = partial(direct.deep_gemm, case)
        found["FlashInferExperts"] = partial(_flashinfer, case, "flashinfer_cutlass")
    else:
        found["FlashInferCuteDSLSm90Experts"] = partial(_flashinfer, case, "flashinfer_cutedsl")
    if case.scales:
        found["DeepGemmMegaMoEExperts"] = partial(mega_moe, case)
    return found


def _flashinfer(case: Case, backend: str) -> Kernel | str:
    return autotuned(by_method(case, backend))


def _if_it_fits(build: Callable[[], Kernel | str]) -> Kernel | str:
    try:
        return build()
    except torch.OutOfMemoryError:
        return "the GPU has no room for its copy of the weights; give more --ranks"
