"""Real `vllm serve` with vLLM's own experts behind the plugin, against transformers."""

import re

import pytest
from support import scrapes, serving
from support.scrapes import totals

from integration.demo.agreement import ANSWER_TOKENS, MEDIAN_LIMIT
from integration.demo.server import plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [pytest.mark.vllm, pytest.mark.serve, pytest.mark.gpu]
P90_LIMIT = 0.075  # twice stock vLLM's in BF16


def serve(tiny, folder, arguments, ranks, slack=1):
    """Gives the start-up line."""
    run = serving.run(tiny("v3"), tiny("v3"), arguments, folder, many_lengths=True)
    for gaps in run.gaps.values():
        assert gaps.median <= slack * MEDIAN_LIMIT and gaps.p90 <= slack * P90_LIMIT
    assert run.lone.median <= slack * P90_LIMIT
    if ranks > 1:  # on vLLM's own path, the warm-up is vLLM's too
        assert not re.search(r"JIT compilation during inference: \S*fused_moe_kernel", run.log)

    phases = ["experts"] if ranks == 1 else ["dispatch", "experts", "combine"]
    assert set(run.decode_counts) == {(rank, phase) for rank in range(ranks) for phase in phases}
    assert min(run.decode_counts.values()) >= ANSWER_TOKENS * NUM_MOE_LAYERS
    samples = scrapes.samples(run.scrape)
    assert set(totals(samples, "nonfinite_outputs_total").values()) == {0}
    assert sum(totals(samples, "tokens_total").values()) > 0
    (line,) = [line for line in run.log.splitlines() if "ep-plugin: transport=" in line]
    return line


def test_two_ranks_with_vllms_experts(tiny, tmp_path):
    flag = plugin_flag(experts="engine", ll_max_tokens=64)
    line = serve(tiny, tmp_path, [*serving.parallel(dp=2), "--api-server-count=1", *flag], ranks=2)
    assert "transport=peer " in line
    assert re.search(
        r"experts=engine \(\w+ of Unquantized\w+, 8 of 16 on each rank; requested", line
    )


def test_auto_takes_vllms_experts_for_a_format_that_ours_lack(tiny, tmp_path):
    """vLLM quantizes this one as it loads, layer by layer."""
    arguments = ["--quantization=int8_per_channel_weight_only", *plugin_flag()]
    line = serve(tiny, tmp_path, arguments, ranks=1, slack=2)
    assert re.search(
        r"experts=engine \(\w+ of Int8OnlineMoEMethod, .*; quantization \w+ is not", line
    )
