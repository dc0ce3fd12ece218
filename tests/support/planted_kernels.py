"""Triton kernels that a trial must turn down."""

import triton
import triton.language as tl


@triton.jit
def uncompilable(out):
    tl.static_assert(False, "planted")


@triton.jit
def spilling(data):
    """Each thread holds more values than it has registers."""
    places = tl.arange(0, 1 << 15)
    values = tl.load(data + places)
    tl.store(data + places, values - tl.sum(values))


@triton.jit
def wild(out, offset):
    tl.store(out + offset, 1)
