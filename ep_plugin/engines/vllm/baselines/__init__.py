"""vLLM's own expert kernels, built as its server builds them, for `bench experts --peers`."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
from ep_plugin.formats import GgufFormat, dense, fp8_block, fp8_channel, mxfp4

Baselines = dict[str, Kernel | str]  # a text says why that baseline is absent

_HUMMING, _HUMMING_BF16 = (f"HummingExperts with {kind} activations" for kind in ("FP8", "BF16"))
# Our names for the classes of vLLM's whose names start so.
_FAMILIES = {"TritonOrDeepGemm": "DeepGemmExperts", "Aiter": "AiterExperts"}


@contextmanager
def open_baselines(
    device: torch.device,
    topk: int,
    max_tokens: int,
    only_default: bool = False,
    only: Container[str] | None = None,
) -> Iterator[Callable[..., Baselines]]:
    """Gives the baselines of some experts, from their w13 and w2 and the scales and extras of
    those. With `only`, just the ones that it names are built, and none is marked as the default.

    The name of the one that vLLM would choose here ends in " (default)". Each must be called once
    with a token count before it is captured with it, because some then tune themselves.
    They share a workspace, which moves when it grows. So a graph of theirs must be captured
    after all have run at its size, and must not outlive a larger call.
    """
    with set_current_vllm_config(VllmConfig()):
        init_workspace_manager(device)
        yield partial(_baselines, TileSearch(), topk, max_tokens, only_default, only)


def _baselines(
    search: TileSearch,
    topk: int,
    max_tokens: int,
    only_default: bool,
    only: Container[str] | None,
    experts: Experts,
    stored: Sequence[Tensor],
    scales: Sequence[Tensor],
    extras: Sequence[Mapping[str, Tensor]] = (),
) -> Baselines:
    case = Case(topk, max_tokens, experts, stored, scales, extras)
    if isinstance(case.format, GgufFormat):
        return {"vllm-gguf-plugin": direct.gguf(case)}
    if only_default:
        return _default(case)
    builders = _builders(search, case)
    if only is not None:
        return {name: _if_it_fits(build) for name, build in builders.items() if name in only}
    if default := default_kernels(case):
        families = _FAMILIES | {"Humming": _HUMMING if case.is_mxfp4 else _HUMMING_BF16}
        default = next((own for its, own in families.items() if default.startswith(its)), default)
        builders.setdefault(default, lambda: by_method(case, "auto"))
    return {
        f"{name} (default)" if name == default else name: _if_it_fits(build)
        for name, build in builders.items()
    }


def _default(case: Case) -> Baselines:
    """Through its method, as some classes choose between two kernels in each call. AITER needs a
    mask of the experts, which only a server's layer would give its method."""
    if (name := default_kernels(case)) is None:
        return {}
    build = direct.aiter if name.startswith("Aiter") else partial(by_method, backend="auto")
    kernel = _if_it_fits(partial(build, case))
    return {f"{name} (default)": autotuned(kernel) if name.startswith("FlashInfer") else kernel}


def _builders(search: TileSearch, case: Case) -> dict[str, Callable[[], Kernel | str]]:
    found: dict[str, Callable[[], Kernel | str]] = {}
    is_4_bit, is_amd = case.format.unit != (1, 1), case.experts.gate.device_info.is_amd
    if not is_4_bit:
        found["TritonExperts"] = partial(direct.triton, case)
        found["TritonExperts with tuned tiles"] = lambda: search.tuned(case, direct.triton(case))
    elif not is_amd:
        if case.is_mxfp4:
            found[_HUMMING] = partial(by_method, case, "humming")
        found[_HUMMING_BF16] = partial(by_method, case, "humming", False)
        found["MarlinExperts"] = partial(by_method, case, "marlin", False)
    if case.format.name not in (dense.FORMAT.name, fp8_block.FORMAT.name, mxfp4.FORMAT.name):
        if case.format is fp8_channel.PER_TENSOR and not is_amd:
            found["FlashInferExperts"] = partial(_flashinfer, case, "flashinfer_cutlass")
        return found
    if is_amd:
        return found | {"AiterExperts": partial(direct.aiter, case)}
    if not case.scales:
        found["FlashInferCuteDSLSm90Experts"] = partial(_flashinfer, case, "flashinfer_cutedsl")
        return found
    if not is_4_bit:
        found["DeepGemmExperts"] = partial(direct.deep_gemm, case)
        found["FlashInferExperts"] = partial(_flashinfer, case, "flashinfer_cutlass")
    return found | {"DeepGemmMegaMoEExperts": partial(mega_moe, case)}


def _flashinfer(case: Case, backend: str) -> Kernel | str:
    return autotuned(by_method(case, backend))


def _if_it_fits(build: Callable[[], Kernel | str]) -> Kernel | str:
    try:
        return build()
    except torch.OutOfMemoryError:
        return "the GPU has no room for its copy of the weights; give more --ranks"
