"""A pause on the GPU whose length is in device memory, so that each replay can have its own."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["loads"])
def _delay_kernel(loads):
    left = tl.load(loads)
    while left > 0:
        left -= tl.minimum(tl.load(loads, volatile=True), 1)


def delay(loads):
    _delay_kernel[(1,)](loads, num_warps=1)


@triton.jit(do_not_specialize_on_alignment=["flag"])
def _wait_kernel(flag):
    raised = tl.load(flag, volatile=True)
    while raised != 0:
        raised = tl.load(flag, volatile=True)


def wait_while(flag):
    """`flag` is in pinned memory, where the host can lower it."""
    _wait_kernel[(1,)](flag, num_warps=1)
