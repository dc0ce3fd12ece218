"""Reads the shipped rules and dashboard, and runs a real Prometheus with them on loopback."""

import json
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError, URLError

import pytest
import yaml

from integration.demo.server import free_port
from support.toolchains import ROOT

FOLDER = ROOT / "integration/prometheus"
DASHBOARD = ROOT / "integration/grafana/dashboard.json"
MINUTE_S = 10  # what a minute of the rules lasts in running()

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def need(program):
    hint = f"no {program}; integration/toolchains/prometheus.sh installs it"
    return shutil.which(program) or pytest.skip(hint)


def rules(name):
    groups = yaml.safe_load((FOLDER / name).read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboard_queries(group):
    """Each panel's queries, with the variables filled in as Grafana does at first."""
    values = {"$group": group, "$batch": ".+", "$__rate_interval": "1m"}
    return [
        re.sub(r"\$\w+", lambda variable: values[variable[0]], target["expr"])
        for panel in json.loads(DASHBOARD.read_text())["panels"]
        for target in panel.get("targets", ())
    ]


def hurried(text):
    return re.sub(r"\b(\d+)m\b", lambda minutes: f"{int(minutes[1]) * MINUTE_S}s", text)


def eventually(look, limit_s=180):
    """What look() returns once none of its assertions fails."""
    give_up = time.monotonic() + limit_s
    while True:
        try:
            return look()
        except (AssertionError, URLError):
            if time.monotonic() > give_up:
                raise
        time.sleep(1)


@dataclass
class Prometheus:
    address: str

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _opener.open(url, timeout=60) as reply:
                return json.load(reply)["data"]
        except HTTPError as error:
            raise AssertionError(f"{path} {parameters}: {error.read().decode()}") from None

    def query(self, expression):
        """The labels and the value of each series now, without those that are NaN."""
        result = self.get("query", query=expression)["result"]
        return [(s["metric"], float(s["value"][1])) for s in result if s["value"][1] != "NaN"]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]


@contextmanager
def running(target, folder):
    """With the shipped files, in which only the target and the intervals are changed."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [target]}]
    config["global"] |= {"scrape_interval": "2s", "evaluation_interval": "2s"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    for name in config["rule_files"]:
        (folder / name).write_text(hurried((FOLDER / name).read_text()))

    address = f"127.0.0.1:{free_port()}"
    command = [need("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    command += [f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            prometheus = Prometheus(address)
            eventually(prometheus.rules, 60)
            yield prometheus
        finally:
            process.kill()
