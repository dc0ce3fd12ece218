"""Watches one real two-rank `vllm serve` as an operator does: idle, busy, and with rank 1 late.

The server runs once, and what was seen is kept for the tests to judge. Only those that are named
test_prometheus_* need Prometheus.
"""

import json
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from support import commands, prometheus, serving, straggler
from support.prometheus import eventually, hurried, need
from support.scrapes import samples, totals

from ep_plugin.metrics.catalogue import METRICS
from integration.demo.server import plugin_flag
from integration.demo.tiny_model import write_v3

pytestmark = [pytest.mark.vllm, pytest.mark.serve]

RECORDS = prometheus.rules("recording.yml")
WAITED_FOR = "ep_rank:ep_plugin_waited_for:ratio1m"
MAY_BE_EMPTY = re.compile("usual_p99|ALERTS")  # these need an hour of history, or a fault

# With little to compute and many layers, the delay is a large share of a step on a busy CPU too.
SLIM = dict(
    hidden_size=128, moe_intermediate_size=128, q_lora_rank=128, num_attention_heads=2,
    num_key_value_heads=2, num_hidden_layers=8, first_k_dense_replace=0,
)  # fmt: skip


@contextmanager
def traffic(server):
    """The same requests to both engines, since one that has more to do is late as well."""
    done = threading.Event()

    def ask(engine):
        while not done.is_set():
            for _ in server.stream([5, 6, 7], 16, engine):
                pass

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, engine) for engine in (0, 1)]
        try:
            yield
        finally:
            done.set()
            for client in clients:
                client.result()


def watch_idle(watcher):
    def scraped():
        assert len(watcher.query("ep_plugin_info")) == 2

    eventually(scraped)
    time.sleep(15)  # longer than a stall or a silence takes to show
    return watcher.query("max_over_time(ALERTS[1h])")  # pending ones too


def watch_queries(watcher, group):
    """How many series each query returns, once all have some or the time is up."""
    queries = [*prometheus.dashboard_queries(group), *(rule["record"] for rule in RECORDS)]
    found = {}

    def all_have_data():
        found.update((q, len(watcher.query(hurried(q)))) for q in queries if not found.get(q))
        assert all(found[query] for query in queries if not MAY_BE_EMPTY.search(query))

    with suppress(AssertionError):
        eventually(all_have_data, 90)
    return {query: found.get(query) for query in queries}


def watch_waits(server):
    """The seconds waited for each rank, and the calls made, in some hundreds of calls."""

    def read():
        found = samples(server.get("/metrics"))
        calls = min(totals(found, "layer_duration_seconds_count").values())
        return calls, totals(found, "peer_wait_seconds_total", "peer")

    first, before = read()

    def added():
        calls, after = read()
        assert calls - first >= 400
        return {"calls": calls - first} | {peer: after[peer] - before[peer] for peer in after}

    return eventually(added)


def watch_top(server):
    """Its answers up to the first that names a rank. On a busy machine 3 s can be too noisy."""
    answers = []
    while len(answers) < 8 and all(answer is None for answer in answers):
        outcome = commands.run("top", f"http://127.0.0.1:{server.port}", "--json", "--interval=3")
        assert outcome.status == 0, outcome.stderr
        answers.append(outcome.document["late_rank"])
    return answers


def watch_straggler(watcher):
    """Until rank 1 alone is named. On a busy machine, rank 0 can truly be late for a while."""
    # What the rule for transports without peer waits makes of the same minute.
    (rule,) = [rule for rule in RECORDS if rule.get("labels") == {"basis": "exchange_time"}]
    query, seen = hurried(rule["expr"].partition("unless")[0]), {}

    def names_rank_1():
        seen["rules"] = watcher.rules()
        seen["inferred"] = {labels["ep_rank"]: share for labels, share in watcher.query(query)}
        assert stragglers(seen) == [("1", "firing")]
        assert seen["inferred"].get("1", 0) > seen["inferred"].get("0", 0) == 0

    with suppress(AssertionError):
        eventually(names_rank_1)
    return seen | {
        "fired": watcher.query('max_over_time(ALERTS{alertstate="firing", ep_rank!=""}[1h])'),
        "waited_for": watcher.query(WAITED_FOR),
        "groups": watcher.get("label/ep_group/values", **{"match[]": "ep_plugin_info"}),
    }


def stragglers(seen):
    (rule,) = [rule for rule in seen["rules"] if rule["name"] == "EpPluginStraggler"]
    return [(alert["labels"]["ep_rank"], alert["state"]) for alert in rule["alerts"]]


def watch(server, switch, folder):
    target = f"127.0.0.1:{server.port}"
    seen = {"target": target}
    installed = shutil.which("prometheus")
    with prometheus.running(target, folder) if installed else nullcontext() as watcher:
        if watcher:
            seen["idle_alerts"] = watch_idle(watcher)
        with traffic(server):
            if watcher:
                seen["series"] = watch_queries(watcher, target)
            switch.touch()
            time.sleep(2)  # for the workers to export what came before
            seen["waits"], seen["top"] = watch_waits(server), watch_top(server)
            if watcher:
                seen |= watch_straggler(watcher)
    return seen | {"scrape": server.get("/metrics")}


@pytest.fixture(scope="module")
def seen(made_once):
    def make(folder):
        write_v3(folder / "model", **{} if torch.cuda.is_available() else SLIM)
        arguments = [*serving.parallel(dp=2), "--api-server-count=1", "--enforce-eager"]
        arguments += ["--worker-extension-cls=support.straggler.Straggler"]
        arguments += plugin_flag(metrics={"per_layer": True, "per_expert": True})
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(straggler.SWITCH, str(folder / "late"))
            with serving.start(folder / "model", arguments, folder) as server:
                (folder / "seen").write_text(json.dumps(watch(server, folder / "late", folder)))

    return json.loads((made_once("monitored", make) / "seen").read_text())


@pytest.fixture
def scraped(seen):
    need("prometheus")
    return seen


def test_prometheus_lint_accepts_the_plugins_metrics(seen):
    # vLLM's own names have colons, which promtool objects to.
    ours = re.findall(r"^(?:# \w+ )?ep_plugin_.*\n", seen["scrape"], re.MULTILINE)
    assert sum(line.startswith("# TYPE") for line in ours) == len(METRICS) - 1  # none is late
    command = [need("promtool"), "check", "metrics"]
    done = subprocess.run(command, input="".join(ours), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_prometheus_has_no_alert_for_an_idle_server(scraped):
    assert scraped["idle_alerts"] == []


def test_prometheus_runs_every_query_and_has_data_for_ordinary_traffic(scraped):
    series = scraped["series"]
    assert [query for query, count in series.items() if count is None] == []
    assert [q for q, count in series.items() if not count and not MAY_BE_EMPTY.search(q)] == []
    assert scraped["groups"] == [scraped["target"]]

    assert len(scraped["rules"]) == len(RECORDS) + len(prometheus.rules("alerts.yml"))
    assert [rule for rule in scraped["rules"] if rule["health"] != "ok"] == []


def test_the_metrics_name_the_late_rank(seen):
    waits = seen["waits"]
    assert waits["1"] > 2 * waits["0"]
    assert waits["1"] > waits["calls"] * straggler.DELAY_S / 2


def test_top_names_the_late_rank(seen):
    assert seen["top"][-1] == 1


def test_prometheus_names_the_late_rank_in_an_alert(scraped):
    assert stragglers(scraped) == [("1", "firing")], scraped["waited_for"]
    assert {labels["alertname"] for labels, _ in scraped["fired"]} == {"EpPluginStraggler"}
    (rule,) = [rule for rule in scraped["rules"] if rule["name"] == "EpPluginStraggler"]
    (alert,) = rule["alerts"]
    expected = rf"of {scraped['target']} spend [\d.]+% of their time waiting for rank 1\.$"
    assert re.search(expected, alert["annotations"]["summary"])


def test_prometheus_finds_that_rank_without_peer_waits_too(scraped):
    assert scraped["inferred"]["1"] > scraped["inferred"]["0"] == 0
