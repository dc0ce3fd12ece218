"""Real `vllm serve` of quantizers' checkpoints on the plugin's experts, against transformers."""

import pytest
import torch
from support import quantized, serving

from integration.demo.agreement import MEDIAN_LIMIT, measure_agreement
from integration.demo.server import plugin_flag

pytestmark = [pytest.mark.vllm, pytest.mark.serve, pytest.mark.gpu]
P90_LIMIT = 0.075  # twice stock vLLM's in BF16
OURS = plugin_flag(experts="plugin")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("w4a16", torch.bfloat16), ("awq", torch.float16), ("modelopt-nvfp4", torch.bfloat16)],
    ids=["w4a16", "awq", "nvfp4"],
)
def test_4_bit_weights_agree_as_bf16_weights_do(tiny, tmp_path, kind, dtype):
    model, exact = tmp_path / "model", tmp_path / "exact"
    quantized.write_model(kind, tiny("v3"), model, exact, dtype)
    run = serving.run(model, exact, OURS, tmp_path, many_lengths=True)
    assert f"experts=plugin ({quantized.KINDS[kind].format}," in run.log
    for gaps in run.gaps.values():
        assert gaps.median <= MEDIAN_LIMIT and gaps.p90 <= P90_LIMIT


def test_fp8_by_channel_is_as_close_as_stock_vllm_is(tiny, tmp_path):
    model, exact = tmp_path / "model", tmp_path / "exact"
    quantized.write_model("fp8-channel", tiny("v3"), model, exact)
    with (
        serving.start(model, OURS, tmp_path / "ours", wait=False) as ours,
        serving.start(model, [], tmp_path / "stock", wait=False) as stock,
    ):
        gaps = []
        for server in (ours, stock):
            server.wait_until_ready()
            gaps.append(measure_agreement(server, exact))
    print(gaps)
    assert "experts=plugin (fp8_channel," in ours.log.read_text()
    assert not serving.disagreements(*gaps, fp8=True)
