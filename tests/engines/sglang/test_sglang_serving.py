"""A real SGLang server of the tiny DeepSeek on two ranks, against transformers and stock SGLang."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import serving
from support.scrapes import samples, totals
from support.sglang_runs import serve

from integration.demo.agreement import measure_agreement
from integration.demo.server import ServerError, free_port

pytestmark = pytest.mark.serve

LENGTHS = (2, 9, 30, 77, 150)
PROMPT = list(range(20))


def scrape_when(server, is_due):
    give_up = time.monotonic() + 60
    while not is_due(found := samples(server.get("/metrics"))):
        assert time.monotonic() < give_up, found
        time.sleep(0.2)
    return found


def rank_process(server, rank):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (found,) = (p for p in children if f"sglang::scheduler_DP{rank}" in " ".join(p.cmdline()))
    return found


def test_two_ranks_serve_wait_for_a_late_rank_and_end_with_a_lost_one(
    tiny, tmp_path, record_property
):
    with serve(tiny("v3"), "", tmp_path / "stock.log") as stock:
        stock.wait_until_ready()
        yardstick = measure_agreement(stock, tiny("v3"), LENGTHS)
        stocks = samples(stock.get("/metrics"))
    assert not [sample for sample in stocks if "ep_plugin" in sample.name]
    assert "ep-plugin:" not in stock.log.read_text()

    port = free_port()
    setting = f'{{"timeout_s": 120, "metrics": {{"port": {port}}}}}'
    flags = "--tp-size=2 --ep-size=2 --attn-dp-size=2"
    with serve(tiny("v3"), flags, tmp_path / "ours.log", setting) as server:
        server.wait_until_ready()
        gaps = measure_agreement(server, tiny("v3"), LENGTHS)
        record_property("summary", f"SGLang on two ranks: {gaps}; stock: {yardstick}")
        assert not serving.disagreements(gaps, yardstick)
        serving.assert_only_on_loopback(server)
        log = server.log.read_text()
        assert log.count("ep-plugin: transport=collective") == 1
        assert "experts=plugin (dense, 8 of 16 on each rank)" in log

        def has_all_phases(found):
            phases = ("dispatch", "experts", "combine")
            counts = [totals(found, "phase_duration_seconds_count", phase=p) for p in phases]
            return all(min(c.get("0", 0), c.get("1", 0)) > 24 for c in counts)

        found = scrape_when(server, has_all_phases)
        of_the_launcher = (
            "sglang:generation_tokens_total"  # lost if we import its library too early
        )
        assert of_the_launcher in {s.name for s in stocks} & {s.name for s in found}
        assert totals(found, "info", by="model_name", engine="0") == {"tiny": 2}
        own_port = type(server)(port, server.process, server.log)
        assert has_all_phases(samples(own_port.get("/metrics")))

        # Each rank in turn serves alone, while the other has no token and only lends its experts.
        answers = [server.complete(PROMPT, 12, dp_rank=rank)["token_ids"] for rank in (0, 1)]
        assert answers[0] == answers[1]

        other = rank_process(server, 1)
        with ThreadPoolExecutor(1) as pool:
            other.send_signal(signal.SIGSTOP)
            late = pool.submit(server.complete, PROMPT, 12, dp_rank=0)
            time.sleep(4)
            assert not late.done()
            other.send_signal(signal.SIGCONT)
            assert late.result()["token_ids"] == answers[0]

            cut_short = pool.submit(server.complete, PROMPT, 1500, dp_rank=0)
            time.sleep(2)
            other.kill()
            assert server.process.wait(60) != 0
            with pytest.raises(ServerError):
                cut_short.result()
