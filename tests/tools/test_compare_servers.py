"""`ep-plugin compare-servers`, against stand-ins for vLLM whose errors are known."""

import codecs
import math
import os
import socket
from contextlib import ExitStack
from itertools import cycle, pairwise
from pathlib import Path

import pytest
from support.commands import finish, run, started
from support.stand_in_server import BOS, StandIn, logprob, refusal, running

from ep_plugin.errors import InputError, RunError
from ep_plugin.tools.compare_servers.client import Client
from ep_plugin.tools.compare_servers.comparison import compare
from ep_plugin.tools.compare_servers.scoring import MAX_BYTES, SAMPLE, read_texts
from ep_plugin.tools.compare_servers.verdict import GapLimits

TEXT = SAMPLE.read_text("utf-8")[:3000]
COMPLETIONS = "/v1/completions"


@pytest.fixture
def servers():
    """servers(baseline={...}, **candidate) starts both, with those fields changed."""
    with ExitStack() as stack:
        yield lambda baseline=(), **candidate: [
            stack.enter_context(running(StandIn(**{"plugin": plugin} | dict(fields))))
            for plugin, fields in ((False, baseline), (True, candidate))
        ]


def compared(pair, texts=(TEXT,), plugin_check=True, key=""):
    roles = zip(("baseline", "candidate"), pair, strict=True)
    clients = [Client(role, server.address, 60, key) for role, server in roles]
    return compare(*clients, texts, GapLimits(), plugin_check, lambda progress: None)


def command(pair, *options, **variables):
    return run("compare-servers", *(server.address for server in pair), *options, **variables)


def test_the_default_run_needs_no_torch(servers):
    script = "import sys; sys.modules['torch'] = None; import ep_plugin.__main__"
    baseline, candidate = servers()
    addresses = (baseline.address, f"http://{candidate.address}/v1/")
    with started("-c", script, "compare-servers", *addresses) as process:
        outcome = finish(process)
    assert outcome.status == 0, outcome.stderr
    _, prefill, decode, perplexity, verdict = outcome.stdout.splitlines()
    assert prefill.split() == ["prefill", str(len(SAMPLE.read_bytes())), *["0.0000"] * 4, "100.0%"]
    assert decode.startswith("decode") and "(+0.00%" in perplexity
    assert verdict == f"ok: http://{candidate.address} agrees with http://{baseline.address}"


def test_a_disagreement_gives_its_figures_and_status_1(servers):
    pair = servers(error=lambda stage, _: {"prefill": -0.25, "decode": 0.125}[stage])
    outcome = command(pair, "--prompt", TEXT, "--json")
    assert "the mean gap in prefill is 0.25" in outcome.error(1)
    assert "decode" not in outcome.error(1)
    report, data = outcome.document, TEXT.encode()
    passages = [[BOS, *data[at : at + 127]] for at in range(0, len(data), 127)]
    loss = -sum(logprob(*pair) for passage in passages for pair in pairwise(passage)) / len(data)
    assert report["perplexity"] == pytest.approx(
        {
            "baseline": math.exp(loss),
            "candidate": math.exp(loss + 0.25),
            "change_percent": 100 * math.expm1(0.25),
            "standard_error_percent": 0,
        }
    )
    for stage, tokens, gap in (("prefill", len(data), 0.25), ("decode", 31 * len(passages), 0.125)):
        gaps = dict.fromkeys(("median_gap", "mean_gap", "p99_gap", "worst_gap"), gap)
        assert report[stage] == pytest.approx({"tokens": tokens, "top1_percent": 100, **gaps})
    assert command(pair, "--max-mean-gap=0.3", "--max-perplexity-percent=30").status == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"error": lambda stage, _: -0.3 * (stage == "decode")}, "the mean gap in decode is 0.3"),
        ({"error": lambda *step: -3 * (step == ("decode", 1))}, "the p99 gap in decode is 3"),
        ({"error": lambda *_: -0.02}, "perplexity changes by +2.02%"),
        ({"error": lambda *_: 0.02}, "perplexity changes by -1.98%"),
        ({"error": lambda *_: -5000}, "the mean gap in prefill is 5e+03"),
        ({"best_step": 2}, "top-1 agreement in prefill is"),
    ],
    ids=["decode", "lone request", "worse", "better", "broken", "top-1"],
)
def test_each_limit_finds_its_fault(servers, fault, cause):
    report = compared(servers(**fault))
    assert not report.ok and cause in report.error


def test_noise_in_a_short_text_is_no_change_in_perplexity(servers):
    errors = cycle([0.13, -0.17])
    pair = servers(error=lambda *_: next(errors))
    short, long = (compared(pair, [text]) for text in (TEXT[:500], TEXT))
    assert short.perplexity.change_percent > 1.5 and short.ok
    assert "perplexity changes" in long.error


def test_batches_of_several_sizes_bypass_the_prefix_cache(servers):
    baseline, candidate = pair = servers()
    compared(pair)
    assert [len(body["prompt"]) for body in candidate.completions] == [1, 4, 16, 1, 4]
    salts = [body["cache_salt"] for body in baseline.completions + candidate.completions]
    assert len(set(salts)) == len(salts)


@pytest.mark.parametrize("short", [{"baseline": {"context": 32}}, {"context": 150}], ids=str)
def test_passages_fit_the_shorter_context(servers, short):
    report = compared(servers(**short))
    assert report.ok and report.prefill.tokens == len(TEXT.encode()) and report.decode.tokens


def test_other_served_names_and_weights(servers):
    assert compared(servers(name="canary")).notes == []
    (note,) = compared(servers(root="/models/\x1b[2Jother")).notes
    assert r"loaded /models/toy and the candidate /models/\x1b[2Jother" in note


def test_api_keys(servers):
    pair = servers({"api_key": "first"}, api_key="second")
    with pytest.raises(InputError, match=r"baseline \S+ needs an API key. Give it in VLLM_API_KEY"):
        compared(pair)
    with pytest.raises(InputError, match=r"candidate \S+ refuses the API key"):
        compared(pair, key="first")
    with pytest.raises(InputError, match=r"^the baseline's API key is not one line of ASCII"):
        compared(pair, key="first\nsecond")
    outcome = command(pair, "--candidate-api-key=second", "--json", VLLM_API_KEY="first\n")
    assert outcome.status == 0 and "first" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        (True, True, "both servers have the plugin on"),
        (False, False, r"candidate \S+ does not show the plugin.*--additional-config"),
        (True, False, "Give the server without the flag first"),
    ],
)
def test_the_plugin_must_be_on_the_candidate_alone(servers, theirs, ours, cause):
    pair = servers({"plugin": theirs}, plugin=ours)
    with pytest.raises(InputError, match=cause):
        compared(pair)
    report = compared(pair, plugin_check=False)
    assert report.ok and not report.plugin_checked


def drop(name):
    return {COMPLETIONS: lambda reply: reply["choices"][0].update({name: None})}


def one_token(reply):
    for choice in reply["choices"]:
        del choice["token_ids"][1:], choice["logprobs"]["top_logprobs"][1:]


def two_models(reply):
    reply["data"].append({"id": "other", "root": "other", "max_model_len": 99})


UNENCODABLE = refusal(400, "Out of range float values are not JSON compliant: nan")
NO_LOGPROBS = refusal(400, "Requested prompt logprobs of 1, which is greater than max allowed: 0")


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ({"encoding": "utf-16"}, InputError, "different tokenizers"),
        ({"encoding": "gb18030"}, InputError, "different tokenizers"),  # equal for ASCII
        ({"context": 31}, InputError, "context of 31 tokens.*--max-model-len"),
        ({"error": lambda *_: 20}, InputError, "returns logits.*--logprobs-mode"),
        ({"error": lambda *_: math.nan}, RunError, "NaN or infinite"),
        ({"error": lambda stage, _: -1e4 * (stage == "decode")}, RunError, "NaN or infinite"),
        ({"replies": {COMPLETIONS: UNENCODABLE}}, RunError, "NaN or infinite"),
        ({"replies": {COMPLETIONS: NO_LOGPROBS}}, RunError, "allowed: 0. It must allow prompt_l"),
        ({"replies": {COMPLETIONS: refusal(500, "a\n\x1b")}}, RunError, r"500: a\\n\\x1b\. See"),
        ({"replies": drop("prompt_logprobs")}, RunError, "log-probability for every token"),
        ({"replies": drop("logprobs")}, RunError, "log-probability for every token"),
        ({"replies": {COMPLETIONS: one_token}}, RunError, "before its first decode step"),
        ({"replies": {"/v1/models": two_models}}, InputError, "does not list one model"),
        ({"replies": {"/v1/models": (200, b"<html>\xff")}}, RunError, "/v1/models as vLLM does"),
        ({"replies": {"/tokenize": (404, b"")}}, RunError, "/tokenize with HTTP status 404"),
        ({"replies": {"/metrics": (404, b"")}}, RunError, "status 404.*--no-plugin-check"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_that_cannot_be_compared(servers, fault, kind, cause):
    with pytest.raises(kind, match=cause):
        compared(servers(**fault))


@pytest.mark.parametrize("listens", [False, True], ids=["down", "silent"])
def test_a_server_that_does_not_answer(listens):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        client = Client("candidate", f"127.0.0.1:{held.getsockname()[1]}", 0.1)
        with pytest.raises(RunError, match="raise --timeout" if listens else "Is the server up"):
            client.tokenize("a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--max-mean-gap=nan"], "--max-mean-gap nan is no limit"),
        (["--timeout=0"], "--timeout 0 is out of range"),
        (["--prompt=Hello"], "has 5 tokens to score, and a verdict needs 500"),
    ],
)
def test_bad_options(servers, options, cause):
    assert cause in command(servers(), *options, "--json").error(2)


def test_one_server_twice(servers):
    with pytest.raises(InputError, match="both addresses are"):
        compared(servers()[:1] * 2, plugin_check=False)


def test_a_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "text").write_bytes(codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode())
    assert read_texts([path], ["and a prompt"]) == ["and a prompt", TEXT]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        ("café".encode("latin-1"), r"is not UTF-8 \(at byte 3\)"),
        ("text".encode("utf-16"), "is not UTF-8"),
        ("text".encode("utf-16-le"), "has NUL bytes"),
    ],
)
def test_what_is_no_text(data, cause, tmp_path):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=f"text {cause}"):
        read_texts([path], [])
    with pytest.raises(InputError, match=f"^--prompt {cause}"):
        read_texts([], [os.fsdecode(data)])


def test_too_much_text_and_none(tmp_path):
    (path := tmp_path / "text").write_text("a" * MAX_BYTES)
    with pytest.raises(InputError, match="as a whole is too large, at over 1 MB"):
        read_texts([path], ["a"])
    os.truncate(path, 1 << 40)
    with pytest.raises(InputError, match="text is too large, at over 1 MB"):
        read_texts([path], [])
    for missing in (tmp_path, Path("absent")):
        with pytest.raises(InputError, match="cannot be read"):
            read_texts([missing], [])
