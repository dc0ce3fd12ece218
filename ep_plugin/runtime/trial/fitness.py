"""What the driver says of the Triton kernels that this process has loaded."""

import gc
import sys

import torch

# AMD's tiles are chosen not to spill, so one that does is not the kernel that CI has judged. On
# NVIDIA, some of our fastest keep a few values outside their loop in memory.
NVIDIA_SPILLS = 16  # registers


def why_spills() -> str | None:
    """Names one that keeps registers in memory. One that exceeds the LDS does not load at all."""
    compiler = sys.modules.get("triton.compiler.compiler")
    kind = getattr(compiler, "CompiledKernel", None)
    allowed = 0 if torch.version.hip else NVIDIA_SPILLS
    # Triton keeps no list of them, and where it caches them differs between its releases.
    for kernel in gc.get_objects() if kind else ():
        if type(kernel) is kind and (spills := vars(kernel).get("n_spills") or 0) > allowed:
            return f"{kernel.name} spills {spills} registers"
    return None
