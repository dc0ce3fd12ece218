"""Real `vllm serve --enable-eplb`, which moves experts while it answers and is reloaded, against
transformers."""

import json
import re
import urllib.error
import urllib.request
from collections import Counter

import pytest
import torch
from support import eplb, serving
from support.serving import parallel

from integration.demo.agreement import MEDIAN_LIMIT, PROMPT_LENGTHS, measure_agreement
from integration.demo.server import plugin_flag

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
ON_GPU = torch.cuda.is_available()
DP2 = [*parallel(dp=2), "--api-server-count=1"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
P90_LIMIT = 0.075 if ON_GPU else 1e-3  # twice stock vLLM's in BF16; on the CPU all is FP32
LENGTHS = PROMPT_LENGTHS if ON_GPU else (2, 17, 43, 96)


def arrivals(server):
    counts = Counter()
    log = server.log.read_text(errors="replace")
    for rank, count in re.findall(r"witness: rank (\d+) received (\d+) experts", log):
        counts[int(rank)] += int(count)
    return counts


def gaps_until_experts_move(server, reference, lengths):
    """A move in the background can outlast a round of requests."""
    before, found = arrivals(server), []
    while set(arrivals(server) - before) != {0, 1}:
        assert len(found) < 20, "experts did not reach both ranks"
        found += measure_agreement(server, reference, lengths).values()
    print(found, arrivals(server) - before)
    return found


def call_workers(server, method, *args):
    request = urllib.request.Request(
        f"http://127.0.0.1:{server.port}/collective_rpc",
        json.dumps({"method": method, "args": args}).encode(),
        {"Content-Type": "application/json"},
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300).close()


@pytest.mark.parametrize(
    ("model", "arguments", "settings"),
    [
        pytest.param("v3", DP2, {"num_redundant_experts": 2}, id="dp2-background"),
        pytest.param(
            "mtp", DP2 + MTP, {"num_redundant_experts": 4, "use_async": False},
            id="mtp-dp2-blocking", marks=pytest.mark.gpu,
        ),
    ],
)  # fmt: skip
def test_answers_stay_right_while_experts_move(
    tiny, tmp_path, monkeypatch, model, arguments, settings
):
    if not ON_GPU:
        eplb.install(tmp_path / "plugin", monkeypatch)
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")  # for /collective_rpc
    settings = {"step_interval": 4, "window_size": 4, "communicator": "torch_gloo"} | settings
    balancing = ["--enable-eplb", f"--eplb-config={json.dumps(settings)}"]
    witness = "--worker-extension-cls=support.eplb.Witness"
    arguments = [*arguments, *balancing, witness, *plugin_flag()]
    with serving.start(tiny(model), arguments, tmp_path) as server:
        for gaps in gaps_until_experts_move(server, tiny("v3"), LENGTHS):
            assert gaps.median <= MEDIAN_LIMIT
            assert gaps.p90 <= P90_LIMIT
        with pytest.raises(urllib.error.HTTPError, match="500"):
            call_workers(server, "save_sharded_state", str(tmp_path))
        call_workers(server, "reload_weights")  # from the same files, into the new placement
        # Alone, a request leaves one engine idle, which must still move its experts in step.
        for gaps in gaps_until_experts_move(server, tiny("v3"), [30]):
            assert gaps.median <= min(MEDIAN_LIMIT, P90_LIMIT)  # too few tokens for a p90
        scrape = server.get("/metrics")

    log = server.log.read_text(errors="replace")
    assert "ep-plugin: saving the weights after EPLB has moved experts is not supported" in log
    (line,) = [line for line in log.splitlines() if "ep-plugin: transport=" in line]
    physical = 16 + settings["num_redundant_experts"]
    assert f"transport={'peer' if ON_GPU else 'collective'} " in line
    assert f"{physical // 2} of {physical} on each rank" in line
    assert ("Graph capturing finished" in log) == ON_GPU
    if model == "mtp":
        assert "EPLB is enabled for MoE part of drafter model" in log
        assert re.search(r"^vllm:spec_decode_num_drafts_total\S* [1-9]", scrape, re.MULTILINE)
