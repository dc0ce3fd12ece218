"""Bad arguments to the public functions get one message, which names the argument."""

import re

import pytest
import torch

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id

DENSE = torch.zeros(2, 16, 8)
FP8 = torch.zeros(2, 130, 128, dtype=torch.float8_e4m3fn)
BYTES = torch.zeros(2, 16, 144, dtype=torch.uint8)
GOOD = dict(
    x=torch.zeros(3, 8),
    gate=ExpertMatrix(DENSE),
    up=ExpertMatrix(DENSE),
    down=ExpertMatrix(DENSE.mT),
    topk_weights=torch.ones(3, 2),
    topk_ids=torch.zeros(3, 2, dtype=torch.int64),
)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DENSE, "int3"), "'int3' is unknown; use one of dense, fp8_block"),
        ((BYTES, "mxfp4"), "mxfp4 scales must be torch.uint8"),
        ((BYTES, "mxfp4", BYTES[..., :9].float()), "one for each 32 columns, not torch.float32"),
        ((BYTES[..., :24], "mxfp4"), "whole blocks of 16 bytes, and 24 bytes are not"),
        ((BYTES,), "name their format, such as format='q4_k'"),
        ((DENSE, "q4_k"), "q4_k data must be torch.uint8"),
        ((BYTES[0], "q4_k"), "must be [experts, rows, row_bytes]"),
        ((BYTES, "q6_k"), "whole blocks of 210 bytes, and 144 bytes are not"),
        ((BYTES, "q4_k", torch.ones(2, 1, 2)), "q4_k data has no scales"),
        ((DENSE[0],), "must be [experts, rows, cols]"),
        ((DENSE[:0],), "none zero"),
        ((DENSE.numpy(),), "not a ndarray"),
        ((FP8,), "pass format='fp8_block' and scales"),
        ((DENSE, "fp8_block"), "must be torch.float8_e4m3fn"),
        ((FP8, "fp8_channel", torch.ones(2)), "on cpu, one for each row, not torch.float32 [2]"),
        ((FP8, "fp8_block"), "scales must be torch.float32 [2, 2, 1] on cpu"),
        ((FP8, "fp8_block", torch.ones(2, 1, 1)), "not torch.float32 [2, 1, 1]"),
        ((DENSE, "dense", torch.ones(2, 1, 1)), "dense data has no scales"),
        ((torch.zeros(1025, 1, 1),), "at most 1024"),
        ((DENSE.to("meta"),), "not on meta"),
    ],
)
def test_expert_matrix(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ExpertMatrix(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DENSE, "dense", 16, 8), "only GGUF formats are packed"),
        ((BYTES, "q4_k", 16, 256), "contiguous uint8 [experts, 1, 4608], not torch.uint8 [2, 16,"),
        ((BYTES.view(1, 2, -1)[..., :2048], "q4_k", 64, 128), "q4_k rows are whole blocks of 256"),
    ],
)
def test_from_packed(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ExpertMatrix.from_packed(*arguments)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", torch.zeros(3, 9), "[T, 8] on cpu, not torch.float32 [3, 9]"),
        ("x", torch.zeros(3, 8).double(), "bfloat16 or float16 or float32"),
        ("x", torch.zeros(3, 8, device="meta"), "on cpu, not torch.float32 [3, 8] on meta"),
        ("gate", DENSE, "wrap the weights in ExpertMatrix"),
        ("up", ExpertMatrix(DENSE[:1]), "must be [2, 16, 8]"),
        ("down", ExpertMatrix(DENSE), "must be [2, 8, 16]"),
        ("topk_ids", torch.zeros(3, 2), "int32 or int64"),
        ("topk_ids", torch.zeros(4, 2).int(), "[3, k]"),
        ("topk_weights", torch.ones(3, 1), "[3, 2]"),
        ("expert_map", [0, 1], "not a list"),
        ("expert_map", torch.zeros(0).int(), "is empty"),
        ("swiglu_limit", 0, "above zero, or None"),
        ("swiglu_limit", True, "not True"),
        ("swiglu_limit", "7", "not '7'"),
    ],
)
def test_fused_moe(name, value, message):
    with pytest.raises(ValueError, match=f"^{name} .*{re.escape(message)}"):
        fused_moe(**GOOD | {name: value})


def test_mul_mat_id():
    with pytest.raises(
        ValueError, match=re.escape("[3, 2, 8] on cpu, not torch.float32 [3, 1, 8]")
    ):
        mul_mat_id(GOOD["gate"], torch.zeros(3, 1, 8), GOOD["topk_ids"])
