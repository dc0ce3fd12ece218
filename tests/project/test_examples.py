"""Each program of examples/, run as a user would: on the GPU, or else on vLLM's CPU build."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import commands, profiles, serving
from support.scrapes import samples, totals

from ep_plugin.tuning import Key
from integration.demo.server import ENVIRONMENT, free_port, plugin_flag, small_engine
from integration.demo.tiny_model import NUM_MOE_LAYERS

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_GPU = torch.cuda.is_available()
TOPK = 4
NAME = 'a "model"\\ {of}\nmine'


def with_vllm(test):
    return pytest.mark.vllm(pytest.mark.serve(test))


@pytest.fixture
def run(tmp_path):
    """The output of a program, which must leave no directory of metrics behind."""

    def python(*arguments, status=0):
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT | serving.environment(tmp_path),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as program:
            stdout, stderr = program.communicate()
        assert program.returncode == status, stdout + stderr
        assert not serving.directories_of(program)
        print(stdout)
        return stderr if status else stdout

    return python


def test_mmid(run):
    rows = re.findall(r"route (\w+), ([\d.]+)% from", run(EXAMPLES / "mmid.py"))
    assert len(rows) == 3
    assert all((route == "reference") != ON_GPU and 0 < float(error) < 1.2 for route, error in rows)


def test_dispatch_combine():
    (agent,) = commands.on_hosts(1, 2, planted="none", script=[EXAMPLES / "dispatch_combine.py"])
    assert agent.status == 0, agent.stderr
    rows = sorted(re.findall(r"rank (\d): (\d+) tokens, ([\d.]+)% from", agent.stdout))
    assert [row[:2] for row in rows] == [("0", "8"), ("1", "11")]
    assert all(float(error) < 0.5 for *_, error in rows)


@with_vllm
def test_offline_inference_counts_each_step_once_and_no_warm_up(run, tiny, tmp_path):
    """It generates at once, with no pause for a thread that polls."""
    port, prompt = free_port(), "Hello"  # a token for each byte
    flag = plugin_flag(metrics={"port": port, "per_layer": True, "per_expert": True})
    output = run(
        "-m", "support.offline", EXAMPLES / "offline.py", port, tmp_path / "scrape", tiny("v3"),
        f"--prompt={prompt}", "--max-tokens=6", "--served-model-name", NAME, *flag, *small_engine(),
    )  # fmt: skip
    assert re.search(rf"'{prompt}' -> .+ \(6 tokens\)", output)

    found, steps = samples((tmp_path / "scrape").read_text()), 6
    tokens = len(prompt) + steps - 1
    assert {sample.labels["model_name"] for sample in found} == {NAME}
    assert totals(found, "layer_duration_seconds_count") == {"0": steps * NUM_MOE_LAYERS}
    assert totals(found, "per_layer_calls_total", "layer") == {"1": steps, "2": steps}
    assert totals(found, "tokens_total") == {"0": tokens * NUM_MOE_LAYERS}
    for name in ("expert_tokens_total", "per_expert_tokens_total"):
        assert totals(found, name, "layer") == {"1": tokens * TOPK, "2": tokens * TOPK}
    assert set(totals(found, "per_expert_tokens_total", "expert")) == set(map(str, range(16)))


@with_vllm
def test_serve_and_scrape(run, tiny):
    output = run(
        EXAMPLES / "serve_and_scrape.py", tiny("v3"), "--port", free_port(), *small_engine()
    )
    assert len(re.findall(r"^'\d times \d is' -> ", output, re.MULTILINE)) == 8
    rows = re.findall(r"^0 +experts +\S+ +(\d+) +(\d+) +(\d+)$", output, re.MULTILINE)
    assert sum(int(calls) for calls, _, _ in rows) >= 32 * NUM_MOE_LAYERS
    assert all(0 < int(p50) <= int(p99) for _, p50, p99 in rows)


def test_a_port_in_use_is_not_taken_for_the_examples_server(run):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        message = run(EXAMPLES / "serve_and_scrape.py", "model", "--port", port, status=1)
    assert f"Port {port} cannot be used" in message


@with_vllm
def test_tune_then_load(run, tiny, tmp_path):
    example = [EXAMPLES / "tune_then_load.py", tiny("v3"), "--port", free_port(), *small_engine()]
    tune = "--tune=--ranks 2 --capacity 512 --tokens 16 --only transport"
    if ON_GPU:
        output = run(*example, tune, *serving.parallel(dp=2), "--api-server-count=1")
        assert re.search(r"[01] of [01] candidates passed, into \S+profile.json", output)
        ranks = re.findall(r"rank (\d), family ll, capacity 512: (?:hit|measured)", output)
        assert sorted(ranks) == ["0", "1"]
        return

    assert "there is nothing to measure" in run(*example, tune, status=2)
    tiles = profiles.tiled(16, 256, "dense", (1, 8, profiles.TILES))
    entries = [
        profiles.entry(Key("cpu", "local", 1, 1, 1024, TOPK, 16, "fp32", family, capacity), tiles)
        for family, capacity in (("ll", 512), ("ht", 2048))
    ]
    output = run(*example, "--profile", profiles.write(tmp_path / "mine.json", *entries))
    assert "'Hello' -> " in output
    assert "rank 0, family ll, capacity 512: hit" in output
    assert "rank 0, family ht, capacity 2048: measured" in output
