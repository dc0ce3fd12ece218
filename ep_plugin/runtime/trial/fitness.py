"""What the driver says of the Triton kernels that this process has loaded."""

import gc
import sys


def why_spills() -> str | None:
    """Names one that keeps registers in memory. One that exceeds the LDS does not load at all."""
    compiler = sys.modules.get("triton.compiler.compiler")
    # Triton keeps no list of them, and where it caches them differs between its releases.
    for kernel in gc.get_objects() if compiler else ():
        if type(kernel) is getattr(compiler, "CompiledKernel", None) and (
            spills := vars(kernel).get("n_spills")
        ):
            return f"{kernel.name} spills {spills} registers"
    return None
