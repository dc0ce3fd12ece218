"""The files in integration/ that an operator deploys, as far as they can be tested at rest."""

import json
import re
import tomllib
from itertools import combinations

import pytest
import yaml
from msgspec.structs import replace
from packaging.requirements import Requirement
from support import prometheus
from support.prometheus import DASHBOARD, FOLDER, need
from support.toolchains import ROOT, run

from ep_plugin.metrics.catalogue import METRICS, RANK_LABELS, STAGE_LABEL
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options

ALERTS, RECORDS = prometheus.rules("alerts.yml"), prometheus.rules("recording.yml")
QUERIES = prometheus.dashboard_queries("a")
CONFIGS = ROOT / "integration/configs"


def test_promtool_accepts_the_config_and_the_rules():
    output = run(need("promtool"), "check", "config", "--lint-fatal", "prometheus.yml", cwd=FOLDER)
    assert f"{len(RECORDS)} rules found" in output and f"{len(ALERTS)} rules found" in output


def test_the_rules_pass_their_cases():
    assert "SUCCESS" in run(need("promtool"), "test", "rules", "cases.yml", cwd=FOLDER)


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_an_alert_fires_in_a_case_with_the_labels_that_its_summary_uses(alert):
    fired = re.findall(
        rf'labels: ALERTS{{alertname="{alert["alert"]}", alertstate="firing", (.*)}}',
        (FOLDER / "cases.yml").read_text(),
    )
    assert fired
    used = set(re.findall(r"\$labels\.(\w+)", alert["annotations"]["summary"]))
    assert all({"ep_group"} <= used <= set(re.findall(r"(\w+)=", labels)) for labels in fired)


def test_the_runbook_has_a_section_for_each_alert():
    names = [alert["alert"] for alert in ALERTS]
    assert re.findall(r"^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE) == names
    links = [alert["annotations"]["runbook"] for alert in ALERTS]
    assert links == [f"docs/runbook.md#{name.lower()}" for name in names]


def test_a_stall_alerts_before_the_server_exits():
    intervals = yaml.safe_load((FOLDER / "prometheus.yml").read_text())["global"]
    (alert,) = [alert for alert in ALERTS if alert["alert"] == "EpPluginStalled"]
    threshold_s = int(alert["expr"].rpartition(">")[2])
    lag_s = 1 + sum(int(intervals[f"{name}_interval"][:-1]) for name in ("scrape", "evaluation"))
    assert "for" not in alert and threshold_s + lag_s < Options().timeout_s


def test_every_metric_and_label_that_is_asked_for_exists():
    """A misspelt one is no error to Prometheus, only an alert that never fires."""
    parts = {"histogram": {"_bucket": ["le"], "_sum": [], "_count": []}}
    parts["summary"] = {"": ["quantile"], "_sum": [], "_count": []}
    common = {"ep_group", "instance", *RANK_LABELS, STAGE_LABEL}
    known = {
        metric.name + suffix: {*common, *metric.labels, *more}
        for metric in METRICS
        for suffix, more in parts.get(metric.type, {"": []}).items()
    }
    known |= {rule["record"]: {"ep_group", "batch", *rule.get("labels", ())} for rule in RECORDS}
    texts = [*QUERIES, *(rule["expr"] for rule in ALERTS + RECORDS)]
    texts += [(FOLDER / "cases.yml").read_text()]
    texts += [(ROOT / "docs" / name).read_text() for name in ("runbook.md", "operating.md")]
    for name, labels in re.findall(r"([\w:]*ep_plugin_[\w:]+)(\{.*?\})?", "\n".join(texts)):
        assert name in known
        assert set(re.findall(r"(\w+)[!=]", labels)) <= known[name], name


def test_the_dashboard_is_whole():
    dashboard = json.loads(DASHBOARD.read_text())
    panels = dashboard["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    for a, b in combinations((panel["gridPos"] for panel in panels), 2):
        assert a["x"] + a["w"] <= b["x"] or a["y"] + a["h"] <= b["y"], (a, b)
    assert {p["datasource"]["uid"] for p in panels if p["type"] != "row"} == {"${datasource}"}
    declared = {variable["name"] for variable in dashboard["templating"]["list"]}
    assert set(re.findall(r"\$\{?(\w+)", json.dumps(panels))) == declared | {"__rate_interval"}


@pytest.fixture(scope="module")
def parsed():
    """parsed(name) is what `vllm serve` makes of that config, and the plugin of its options."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(name):
        given = parser.parse_args(["serve", "/models/r1", "--config", f"{CONFIGS / name}.yaml"])
        command.validate(given)
        return given, read_options(given.additional_config)

    return parse


@pytest.mark.vllm
def test_the_config_for_one_node_turns_the_plugin_on(parsed):
    given, options = parsed("one-node")
    assert (given.data_parallel_size, given.enable_expert_parallel) == (8, True)
    assert options == Options(transport="peer")


@pytest.mark.vllm
def test_the_two_nodes_differ_only_in_their_roles(parsed):
    (head, head_options), (other, other_options) = map(parsed, ["mi308x-head", "mi308x-headless"])
    differing = {name for name, value in vars(head).items() if value != getattr(other, name)}
    assert differing == {"headless", "data_parallel_start_rank", "additional_config"}
    assert other.headless and other.data_parallel_start_rank == head.data_parallel_size_local
    assert other_options.metrics.address == ("127.0.0.1", 9400)
    assert replace(other_options, metrics=True) == head_options


@pytest.mark.parametrize(("name", "backend"), [("cuda", "cuda"), ("rocm", "hip")])
def test_a_container_file_builds_its_back_end_on_the_supported_vllm(name, backend):
    text = (ROOT / f"integration/containers/{name}.Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (version,) = re.findall(r"^ARG BASE_IMAGE=[\w-]+/[\w-]+:v(.*)", text, re.MULTILINE)
    assert version in Requirement(*project["optional-dependencies"]["vllm"]).specifier
    assert f"EP_PLUGIN_BACKEND={backend} " in text
    (copied,) = re.findall(r"^COPY (\S+)", text, re.MULTILINE)
    assert ROOT / copied == CONFIGS
