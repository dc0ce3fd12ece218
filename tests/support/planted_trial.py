"""The plugin's side of a trial, with a fault in its kernels: python -m support.planted_trial FAULT

On a GPU the faults are real ones of Triton's kernels.
"""

import os
import sys
import time
from unittest import mock

import torch

from ep_plugin.experts.swiglu import Experts
from ep_plugin.runtime.trial import contender, ours


def planted(fault):
    """For the process that starts the trial."""
    return mock.patch.object(contender, "COMMAND", ("-m", __name__, fault))


def dawdle(x):
    if x.is_cuda:
        torch.cuda._sleep(2_000_000)
    else:
        time.sleep(0.02)


def _on_the_gpu(fault, out):
    from support import planted_kernels as kernels

    if fault == "compile":
        kernels.uncompilable[(1,)](out)
    elif fault == "spill":
        kernels.spilling[(1,)](torch.zeros(1 << 15, device=out.device), num_warps=1)
    elif fault == "address":
        kernels.wild[(1,)](out, 1 << 44)


def _plant(fault):
    stock = Experts.run

    def run(self, x, weights, ids, out, *rest):
        stock(self, x, weights, ids, out, *rest)
        if fault == "slow":
            dawdle(x)
        elif fault == "wrong" and len(x) > 4:
            out *= 1.2
        elif fault == "abort":
            print("LLVM ERROR: planted", flush=True)
            os.abort()
        elif fault == "hang":
            time.sleep(600)
        elif x.is_cuda:
            _on_the_gpu(fault, out)
        elif fault == "compile":
            from triton.runtime.errors import OutOfResources

            raise OutOfResources(2, 1, "planted")

    Experts.run = run


if __name__ == "__main__":
    _plant(sys.argv[1])
    ours.main()
