"""An expert-parallel MoE layer with no engine: on the GPUs if there are any, and else on the CPU.

torchrun --nproc-per-node 2 examples/dispatch_combine.py
"""

import os

import torch
import torch.distributed as dist

from ep_plugin import Dispatcher, ExpertMatrix, fused_moe

EXPERTS, HIDDEN, INNER, TOPK, CAPACITY = 16, 512, 256, 4, 64


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    rank, device = dist.get_rank(), torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)

    torch.manual_seed(0)  # every rank makes the whole model, to compare with
    shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    whole = [(torch.randn(EXPERTS, *shape) / 16).to(device, torch.bfloat16) for shape in shapes]

    torch.manual_seed(1 + rank)
    tokens = 8 + 3 * rank % 32  # the ranks need not have the same number
    x = torch.randn(tokens, HIDDEN).to(device, torch.bfloat16)
    weights, ids = torch.randn(tokens, EXPERTS).to(device).softmax(1).topk(TOPK)

    sizes = {"hidden": HIDDEN, "topk": TOPK, "num_experts": EXPERTS, "capacity": CAPACITY}
    with Dispatcher(**sizes, device=device) as dispatcher:
        own = [ExpertMatrix(matrix[dispatcher.local_experts]) for matrix in whole]

        got = dispatcher.dispatch(x, weights, ids)
        results = fused_moe(
            got.x, *own, got.topk_weights, got.topk_ids, expert_map=dispatcher.expert_map
        )
        y = dispatcher.combine(got, results)

    alone = fused_moe(x, *map(ExpertMatrix, whole), weights, ids).float()
    error = (y - alone).norm() / alone.norm()
    print(f"rank {rank}: {tokens} tokens, {error:.2%} from the result of one device\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
