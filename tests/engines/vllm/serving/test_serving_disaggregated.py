"""Prefill on one server and decode on another, with NIXL between them and the flag on in both."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
import transformers
from support import disaggregated, scrapes, serving
from support.scrapes import totals

from ep_plugin.health.liveness import LATE_S
from integration.demo import latency
from integration.demo.agreement import ANSWER_TOKENS, MEDIAN_LIMIT, measure_agreement
from integration.demo.server import plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.serve,
    pytest.mark.skipif(not find_spec("nixl"), reason="NIXL is not installed"),
]
ON_GPU = torch.cuda.is_available()
LENGTHS = (2, 17, 64, 65, 113, 150)  # within a block of the cache, at its end, and past it
HELD_PROMPT, HELD_ANSWER = list(range(40, 140)), 8


def vllm_total(samples, name, **labels):
    own = (s for s in samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())
    return sum(sample.value for sample in own)


@contextmanager
def stopped(server):
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)


def answer_after_a_slow_transfer(pair):
    """The prefill side stops with the prompt's KV cache, for longer than a rank may be late. The
    decode side's ranks meanwhile take steps without a forward, and dummy steps."""
    first, logged = pair.begin(HELD_PROMPT), len(pair.decode.log.read_text())
    seen = []
    with ThreadPoolExecutor(1) as pool, stopped(pair.prefill):
        answer = pool.submit(pair.finish, first, HELD_PROMPT, HELD_ANSWER, temperature=0)
        end = time.monotonic() + LATE_S + 3
        while time.monotonic() < end:
            time.sleep(1)
            seen.append(scrapes.samples(pair.decode.get("/metrics")))
        assert not answer.done()
    calls = [totals(samples, "layer_duration_seconds_count") for samples in seen]
    assert all(calls[-1][rank] > calls[len(calls) // 2][rank] for rank in "01")
    for samples in seen:
        assert not totals(samples, "late_seconds")
        assert max(totals(samples, "stall_seconds").values()) < LATE_S
    assert "ep-plugin:" not in pair.decode.log.read_text()[logged:]
    return answer.result()["token_ids"]


def assert_greedy(reference, prompt, answer):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        reference, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    behind = logits.amax(1) - logits[range(len(answer)), answer]
    assert behind.max() <= (0.25 if ON_GPU else 0)  # BF16 may swap two that are nearly as likely


def test_the_decode_side_continues_from_the_prefill_sides_cache(tiny, tmp_path):
    prefill = plugin_flag(family="ht", timeout_s=600)  # it is stopped below
    decode = [*serving.parallel(dp=2), "--api-server-count=1", "--max-num-batched-tokens=64"]
    decode += plugin_flag(family="ll")
    with disaggregated.start(tiny("v3"), prefill, decode, tmp_path) as pair:
        gaps = measure_agreement(pair, tiny("v3"), LENGTHS)
        held = answer_after_a_slow_transfer(pair)
        sides = (pair.prefill, pair.decode)
        first, second = (scrapes.samples(latency.settled(server.get)) for server in sides)
        for server in reversed(sides):
            serving.stop_and_see_no_directory_left(server)

    print(gaps)
    for stage in gaps.values():  # FP32 on the CPU agrees to the last digits, as on one server
        assert stage.median <= MEDIAN_LIMIT and (ON_GPU or stage.p90 <= 1e-4)
    assert len(held) == HELD_ANSWER
    assert_greedy(tiny("v3"), HELD_PROMPT, held)

    # Each scrape has only its own server's ranks.
    assert totals(first, "info", transport="local", ranks="1") == totals(first, "info") == {"0": 1}
    dispatching = totals(second, "info", transport="peer" if ON_GPU else "collective", ranks="2")
    assert dispatching == totals(second, "info") == {"0": 1, "1": 1}
    assert totals(first, "profile_status", by="family").keys() == {"ht"}
    assert totals(second, "profile_status", by="family").keys() == {"ll"}

    # Of a prompt, the decode side computes only the last token, and of an answer all but the last.
    prompts, requests = sum(LENGTHS) + len(HELD_PROMPT), len(LENGTHS) + 1
    answers = sum(ANSWER_TOKENS + 4 * index for index in range(len(LENGTHS))) + HELD_ANSWER
    assert sum(totals(first, "tokens_total").values()) == prompts * NUM_MOE_LAYERS
    assert sum(totals(second, "tokens_total").values()) == answers * NUM_MOE_LAYERS
    assert all(totals(second, "tokens_total").values())
    received = vllm_total(second, "prompt_tokens_by_source_total", source="external_kv_transfer")
    assert received >= prompts - requests
    assert vllm_total(second, "nixl_bytes_transferred_count") == requests
    for samples in (first, second):
        for name in ("invalid_ids_total", "nonfinite_outputs_total", "timeouts_total"):
            assert set(totals(samples, name).values()) == {0}, name
