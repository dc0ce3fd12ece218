"""A trained model under real `vllm serve`, scored by the code of `ep-plugin compare-servers`.

In FP32 a server takes 7 GB, so one runs at a time: the candidates first, and then stock vLLM.
"""

import json
import math
import pickle
import urllib.request
from dataclasses import dataclass

import pytest
import torch
from support import commands, granite, scrapes, serving
from support.scrapes import totals

from ep_plugin.tools.compare_servers.client import Client
from ep_plugin.tools.compare_servers.scoring import SAMPLE, generate, make_batches, rescore
from ep_plugin.tools.compare_servers.verdict import Figures, GapLimits
from integration.demo import latency
from integration.demo.server import plugin_flag, serve

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
ON_GPU = torch.cuda.is_available()  # there the servers compute in BF16
# A CPU gets five passages of up to 111 tokens, with answers of 16.
TEXT = SAMPLE.read_text("utf-8")[: None if ON_GPU else 1950]
KEY = "of-the-test"
# A step of 256 tokens ends inside a passage.
ENGINE = ["--max-model-len=128", "--max-num-batched-tokens=256", "--kv-cache-memory-bytes=256M"]
ENGINE += [f"--api-key={KEY}"]
PLUGIN = plugin_flag(metrics={"per_layer": True})
SWAPPABLE = ["--worker-extension-cls=support.swapped_experts.Swap"]


@dataclass
class Runs:
    passages: list
    figures: dict  # against stock vLLM, by candidate
    scrapes: dict  # by the number of ranks
    stock: list  # its scores of the passages
    without_plugin: commands.Outcome  # of the command, with stock vLLM as its candidate


def start(name, arguments, folder):
    environment = serving.environment(folder) | {"VLLM_SERVER_DEV_MODE": "1"}
    arguments = [*ENGINE, f"--served-model-name={name}", *arguments]
    return serve(granite.NAME, arguments, folder / f"{name}.log", environment, popen=serving.popen)


def client_of(server):
    return Client("server", f"127.0.0.1:{server.port}", 900, KEY)


def swap_two_experts(server):
    request = urllib.request.Request(
        f"http://127.0.0.1:{server.port}/collective_rpc",
        json.dumps({"method": "swap_two_experts"}).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"},
    )
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300).close()


def record(folder):
    generated, scraped = {}, {}
    for ranks, arguments in ((1, SWAPPABLE), (2, [*serving.parallel(2), "--api-server-count=1"])):
        with start(f"ranks-{ranks}", PLUGIN + arguments, folder) as server:
            client = client_of(server)
            assert client.has_plugin()
            batches = make_batches([client], [TEXT])
            generated[ranks] = [(batch, generate(client, batch)) for batch in batches]
            scraped[ranks] = latency.settled(server.get)
            if ranks == 1:
                swap_two_experts(server)
                generated["swapped"] = [(batches[1], generate(client, batches[1]))]

    with start("stock", [], folder) as server:
        client, pairs = client_of(server), {}
        for name, answers in generated.items():
            prefill, decode = zip(*(rescore(client, *answer) for answer in answers), strict=True)
            pairs[name] = [[pair for part in stage for pair in part] for stage in (prefill, decode)]
        addresses = (f"localhost:{server.port}", client.url)
        outcome = commands.run("compare-servers", *addresses, "--json", VLLM_API_KEY=KEY)
    runs = Runs(
        [passage for batch in batches for passage in batch.passages],
        {name: Figures.of(*stages) for name, stages in pairs.items()},
        scraped,
        [pair.baseline for pair in pairs[1][0]],
        outcome,
    )
    (folder / "runs").write_bytes(pickle.dumps(runs))


@pytest.fixture(scope="module")
def runs(made_once):
    return pickle.loads((made_once("trained-servers", record) / "runs").read_bytes())


@pytest.mark.parametrize("ranks", [1, 2])
def test_perplexity_is_within_half_a_percent_of_stock_vllms(runs, ranks, record_property):
    figures = runs.figures[ranks]
    print(figures)
    theirs, ours = figures.perplexity.baseline, figures.perplexity.candidate
    record_property("summary", f"perplexity on {ranks} rank(s): {ours:.4f}, stock {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)
    assert not list(figures.failures(GapLimits()))
    if not ON_GPU:
        assert figures.prefill.median_gap < 1e-4 and figures.decode.median_gap < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plugin_ran_every_layer(runs, ranks):
    found = scrapes.samples(runs.scrapes[ranks])
    for rank in map(str, range(ranks)):
        pairs = totals(found, "expert_tokens_total", by="layer", ep_rank=rank)
        assert len(pairs) == granite.LAYERS and min(pairs.values()) > 0
    if ranks == 2:
        sent = totals(found, "sent_bytes_total", phase="dispatch")
        assert len(sent) == 2 and min(sent.values()) > 0


def test_two_swapped_experts_fail_the_default_limits(runs):
    print(runs.figures["swapped"])
    failures = "; ".join(runs.figures["swapped"].failures(GapLimits()))
    assert "gap in prefill" in failures and "gap in decode" in failures


def test_the_command_sees_that_stock_vllm_has_no_plugin(runs):
    assert "does not show the plugin" in runs.without_plugin.error(2)


def test_stock_vllm_agrees_with_transformers(runs):
    model, wanted = granite.load(), []
    for tokens in map(torch.tensor, runs.passages):
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        wanted += logprobs.gather(1, tokens[1:, None])[:, 0].tolist()
    errors = torch.tensor([score.logprob for score in runs.stock]) - torch.tensor(wanted)
    perplexity = math.exp(-sum(wanted) / len(wanted))
    print(f"perplexity {perplexity}, errors {errors.abs().median()} to {errors.abs().max()}")
    assert perplexity < 30  # random weights give about 49,155, the size of the vocabulary
    stock = runs.figures[1].perplexity.baseline
    assert stock == pytest.approx(perplexity, rel=0.02 if ON_GPU else 1e-3)
    assert errors.abs().median() < (0.05 if ON_GPU else 1e-4)
