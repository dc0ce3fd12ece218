"""Multiplies by GGUF experts with mul_mat_id, without vLLM, on the GPU if there is one.

python examples/mmid.py
"""

import torch

from ep_plugin import ExpertMatrix, last_route, mul_mat_id

EXPERTS, ROWS, COLS, TOPK = 16, 256, 512, 4


def to_q8_0(weights: torch.Tensor) -> torch.Tensor:
    """The bytes that a GGUF file would hold: for each 32 weights, an FP16 scale and 32 int8."""
    blocks = weights.unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).half()
    codes = (blocks / scales).round().to(torch.int8)
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(-2)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = torch.randn(EXPERTS, ROWS, COLS, device=device)
    matrix = ExpertMatrix(to_q8_0(weights), format="q8_0")  # repacks once, so keep it

    for tokens in (1, 8, 128):  # on a GPU, the batch chooses the kernels
        x = torch.randn(tokens, COLS, device=device, dtype=torch.bfloat16)
        ids = torch.rand(tokens, EXPERTS, device=device).topk(TOPK).indices
        y = mul_mat_id(matrix, x, ids)  # float32 [tokens, TOPK, ROWS]

        exact = torch.einsum("tkrc,tc->tkr", weights[ids], x.float())
        error = (y - exact).norm() / exact.norm()
        print(f"{tokens:3} tokens: route {last_route().name}, {error:.2%} from the FP32 product")


if __name__ == "__main__":
    main()
