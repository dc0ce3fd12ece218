"""One side of test_mmid_parity.py, on whichever routes the environment chooses.

usage: python -m support.parity_child RESULTS [SIMT_HARNESS]      (without a harness, on the GPU)
"""

import sys
from pathlib import Path

import torch

from ep_plugin import fused_moe, last_route, mul_mat_id
from ep_plugin.experts import matrix
from ep_plugin.ops import extension
from support import harness, oracle

FORMATS = ("q4_0", "q8_0", "q4_k", "q5_k", "q6_k")
WIDTHS = (2, 4, 8, 9, 16)
TOPK, HIDDEN = 2, 2048


def run_cases(device):
    """For each format and width, a route and a result for each function. A whole layer of real
    size is too slow to simulate."""
    whole = device == "cuda"
    # So that the legacy side takes per_pair at some widths and tiled at others.
    experts = 16 if matrix.describe(torch.device(device)).has_int8_mma else 2
    cases = {}
    for format in FORMATS:
        gate, up, down = oracle.random_experts(
            experts, HIDDEN, 1408 if whole else 64, format, device
        )
        for width in WIDTHS:
            x, weights, ids = oracle.random_batch(
                width, HIDDEN, experts, TOPK, torch.float16, width, device
            )
            ids[-1] = torch.tensor([-1, int(ids[0, 0])])
            results = cases[format, width] = [(mul_mat_id(gate, x, ids).cpu(), last_route().name)]
            if whole:
                layer = fused_moe(x, gate, up, down, weights, ids)
                results.append((layer.cpu(), last_route().name))
    return cases


def main(results, simt=None):
    if simt:
        extension._module = harness.load(Path(simt))
        matrix.describe = harness.describe
    torch.save(run_cases("cpu" if simt else "cuda"), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
