"""vllm-gguf-plugin's kernels, which run the matrices outside the routed experts, for each type."""

import pytest
import torch
from support import blocks

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]
ROWS, COLS = 200, 768


@pytest.mark.parametrize("format", [name for name in blocks.NAMES if "mxfp4" not in name])
def test_a_matrix_and_an_embedding_agree_with_the_gguf_package(format):
    from ep_plugin.engines.vllm.gguf.linear import apply_gguf_embedding, fused_mul_mat_gguf

    (data,) = blocks.random_bytes(format, 1, ROWS + 1, COLS, 0)  # a kernel reads past the last row
    wanted, kind = blocks.dequantize(data, format)[:ROWS], int(blocks.type_of(format))
    weight, ids = data.cuda()[:ROWS], torch.arange(0, ROWS, 7)

    rows = apply_gguf_embedding(ids.cuda(), weight, kind, COLS, torch.float32).cpu()
    assert (rows - wanted[ids]).norm() <= 3e-3 * wanted[ids].norm()  # some compute in FP16
    for tokens in (1, 40):  # a kernel for each
        x = torch.randn(tokens, COLS, generator=torch.Generator().manual_seed(0)).bfloat16()
        got, product = fused_mul_mat_gguf(x.cuda(), weight, kind).cpu(), x.float() @ wanted.T
        assert (got - product).norm() <= 0.03 * product.norm()
