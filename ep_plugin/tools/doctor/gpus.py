"""The GPUs, and whether the plugin's kernels run on them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from pathlib import Path
from typing import Literal

from ep_plugin.errors import LoadError, lacks_memory
from ep_plugin.tools.doctor.findings import (
    Check,
    DoctorRequest,
    Extension,
    Facts,
    Findings,
    GpuInfo,
    size,
)

DRIVERS = {Path("/dev/kfd"): "ROCm", Path("/dev/nvidiactl"): "CUDA"}
MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
OLDEST_SM = 70
_FREE_MEMORY = "Run this again when the GPU has free memory."


def devices(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    import torch

    from ep_plugin.ops.device import describe

    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = describe(torch.device("cuda", index))
        memory = torch.cuda.get_device_properties(index).total_memory
        facts.gpus.append(
            GpuInfo(index, device.names[0], device.arch, device.compute_units, memory)
        )
    for kind, gpus in _grouped(facts.gpus, _kind).items():
        if gpus[0].arch.startswith("sm_") and int(gpus[0].arch[3:]) < OLDEST_SM:
            fix = f"Use GPUs of sm_{OLDEST_SM} or later, and hide others with {MASKS[0]}."
            yield check.failed(f"{_named(gpus)}: {kind}, is too old for the kernels", fix)
        else:
            yield check.ok(f"{_named(gpus)}: {kind}")
    if facts.gpus:
        return

    # Whether that stops serving is for vLLM to say, which may be one for the CPU.
    if torch.version.hip or torch.version.cuda:
        masks = [f"{name}={os.environ[name]}" for name in MASKS if name in os.environ]
        fix = f"To use a GPU, unset or correct {' and '.join(masks)}." if masks else check.fix
        yield check.warning("torch sees none", fix)
    elif toolkit := next((name for node, name in DRIVERS.items() if node.exists()), None):
        fix = f"To use the GPU, install the {toolkit} builds of torch and vLLM."
        yield check.warning("this host has a GPU driver, but torch is built for the CPU", fix)
    else:
        yield check.warning("none, so only vLLM's build for the CPU could serve")


def extension(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    from ep_plugin.ops import wgmma
    from ep_plugin.ops.extension import has_hopper, load

    if not facts.gpus and not {"hip", "cuda"} & set(facts.versions):
        yield check.ok("not needed with a torch for the CPU")
        return
    try:
        module = load()
    except LoadError as error:
        refusal = check.refused(error.args[0])
        yield refusal if facts.gpus else check.warning(refusal.text, refusal.fix)
        return
    built = module.ARCHITECTURES.split()
    facts.extension = Extension(module.BACKEND, built)
    text = f"built for {module.BACKEND} {module.RUNTIME_MAJOR}: {module.ARCHITECTURES}"

    found = {gpu.arch: coverage(gpu.arch, built) for gpu in facts.gpus}
    if lacking := [arch for arch in found if found[arch] == "none"]:
        yield check.failed(f"{text}, and not for {', '.join(lacking)}", _rebuild_for(facts.gpus))
    elif lacking := [arch for arch in found if found[arch] == "ptx"]:
        text += f"; for {', '.join(lacking)} the driver must compile an older GPU's PTX"
        yield check.warning(text, _rebuild_for(facts.gpus))
    elif "sm_90" in found and not has_hopper():
        yield check.warning(f"{text}; {wgmma.NOT_BUILT}", wgmma.TO_BUILD)
    else:
        yield check.ok(text)


def kernels(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    for problem, gpus in _grouped(facts.gpus, _try_kernels).items():
        if not problem:
            yield check.ok(f"{_named(gpus)}: the kernels load, and one ran with the right result")
        elif lacks_memory(problem):
            yield check.warning(f"{_named(gpus)}: not tried, for lack of memory", _FREE_MEMORY)
        else:
            fix = f"{_rebuild_for(facts.gpus)}, with a toolkit that the driver supports."
            yield check.failed(f"{_named(gpus)}: {problem}", fix)


def experts(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    """Triton compiles when a model loads, and needs a toolchain on the host for that."""
    import torch

    from ep_plugin.experts.functions import fused_moe
    from ep_plugin.experts.matrix import ExpertMatrix

    def layer(device: str) -> torch.Tensor:
        torch.manual_seed(0)
        x, *matrices = torch.randn(4, 128), *(torch.randn(3, 2, 128, 128) / 11)
        weights, ids = torch.rand(4, 2).topk(2)
        gate, up, down = (ExpertMatrix(matrix.half().to(device)) for matrix in matrices)
        y = fused_moe(x.half().to(device), gate, up, down, weights.to(device), ids.to(device))
        return y.float().cpu()

    usable = [gpu for gpu in facts.gpus if gpu.runs_kernels]
    for arch, (gpu, *_) in _grouped(usable, lambda gpu: gpu.arch).items():
        try:
            got, expected = layer(f"cuda:{gpu.index}"), layer("cpu")
        except RuntimeError as problem:
            if not lacks_memory(problem):
                raise
            yield check.warning(f"{arch}: not tried, for lack of memory", _FREE_MEMORY)
            continue
        if (error := float((got - expected).norm() / expected.norm())) < 0.02:
            yield check.ok(f"{arch}: Triton compiled a small layer, whose result is right")
        else:
            yield check.failed(f"{arch}: a small layer's result is off by {error:.0%}")


def peer_access(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    import torch

    pairs = list(permutations(range(len(facts.gpus)), 2))
    if closed := [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]:
        facts.no_peer = "the GPUs cannot all reach each other"
        yield check.warning(
            f"GPU {closed[0][0]} cannot reach GPU {closed[0][1]} ({len(closed)} of {len(pairs)} "
            "directions are closed), so ranks on them would use collective, which is slower"
        )
    elif pairs:
        yield check.ok(f"granted between all {len(facts.gpus)} GPUs; `ep-plugin check` tries it")
    elif facts.gpus:
        yield check.ok("not needed with one GPU")


def coverage(arch: str, built: Sequence[str]) -> Literal["native", "ptx", "none", "unknown"]:
    """Whether a build has code for a GPU. `arch` is as in gfx942 or sm_90, and `built` is CMake's
    list, as in gfx942:xnack-, 90-real or 90-virtual."""
    if arch.startswith("gfx"):
        if arch in (target.partition(":")[0] for target in built):
            return "native"
        by_name = all(target.startswith("gfx") and "generic" not in target for target in built)
        return "none" if by_name else "unknown"

    sm = int(arch.removeprefix("sm_"))
    targets = [(int(number), kind) for number, _, kind in (t.partition("-") for t in built)]
    # Machine code also runs on later chips of its major version, and PTX on any later one.
    if any(n <= sm and n // 10 == sm // 10 and kind != "virtual" for n, kind in targets):
        return "native"
    return "ptx" if any(n <= sm and kind != "real" for n, kind in targets) else "none"


def _rebuild_for(gpus: list[GpuInfo]) -> str:
    archs = list(dict.fromkeys(gpu.arch for gpu in gpus))
    if archs[0].startswith("gfx"):
        variables = f"EP_PLUGIN_BACKEND=hip PYTORCH_ROCM_ARCH='{';'.join(archs)}'"
    else:
        capabilities = ";".join(f"{arch[3:-1]}.{arch[-1]}" for arch in archs)
        variables = f"EP_PLUGIN_BACKEND=cuda TORCH_CUDA_ARCH_LIST='{capabilities}'"
    return f"In ep-plugin's source, run `{variables} pip install --force-reinstall --no-deps .`"


def _try_kernels(gpu: GpuInfo) -> str:
    """What went wrong, if anything."""
    import torch

    from ep_plugin.ops import extension, wire
    from ep_plugin.ops.device import describe

    device = torch.device("cuda", gpu.index)
    x, encoding = torch.linspace(-3, 5, 512).view(2, 256), describe(device).fp8
    try:
        with torch.cuda.device(device):
            extension.load().preload_peer_kernels()
            codes, scales = (part.cpu() for part in wire.quantize(x.to(device), encoding))
    except RuntimeError as error:
        problem = str(error).partition("\n")[0] or type(error).__name__
        gpu.runs_kernels = None if lacks_memory(problem) else False
        return problem
    right_codes, right_scales = wire.quantize(x, encoding)
    same_codes = torch.equal(codes.view(torch.uint8), right_codes.view(torch.uint8))
    gpu.runs_kernels = same_codes and torch.equal(scales, right_scales)
    return "" if gpu.runs_kernels else "a kernel gave a wrong result"


def _kind(gpu: GpuInfo) -> str:
    return f"{gpu.name}, {gpu.arch}, {gpu.compute_units} compute units, {size(gpu.memory_bytes)}"


def _grouped(gpus: Iterable[GpuInfo], key: Callable[[GpuInfo], str]) -> dict[str, list[GpuInfo]]:
    groups = defaultdict(list)
    for gpu in gpus:
        groups[key(gpu)].append(gpu)
    return groups


def _named(gpus: list[GpuInfo]) -> str:
    return f"GPU {', '.join(str(gpu.index) for gpu in gpus)}"
