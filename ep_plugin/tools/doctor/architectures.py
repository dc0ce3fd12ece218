"""Whether a build has code for a GPU, from CMake's list of its architectures."""

from collections.abc import Sequence
from typing import Literal

Coverage = Literal["native", "ptx", "none", "unknown"]


def coverage(arch: str, built: Sequence[str] | None) -> Coverage:
    """`arch` is as in gfx942 or sm_90, and `built` as in gfx942:xnack-, 90-real or 90-virtual."""
    if built is None:
        return "unknown"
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


def rebuild_for(archs: Sequence[str]) -> str:
    if archs[0].startswith("gfx"):
        variables = f"EP_PLUGIN_BACKEND=hip PYTORCH_ROCM_ARCH='{';'.join(archs)}'"
    else:
        capabilities = ";".join(f"{arch[3:-1]}.{arch[-1]}" for arch in archs)
        variables = f"EP_PLUGIN_BACKEND=cuda TORCH_CUDA_ARCH_LIST='{capabilities}'"
    return f"In ep-plugin's source, run `{variables} pip install --force-reinstall --no-deps .`"
