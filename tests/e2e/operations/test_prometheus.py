"""The shipped files, in a real Prometheus that watches a real graph."""

import json
import math
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

from baton.runtime.addresses import free_port
from tests.support.graphs import http_get
from tests.support.processes import ROOT, wait_until
from tests.support.programs import program
from tests.support.routing import Router, new_tokens

CONFIGS = ROOT / "configs"


@pytest.fixture(scope="module")
def prometheus(router_graph, tmp_path_factory):
    """A function that calls its API."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((CONFIGS / "prometheus" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(CONFIGS / "prometheus" / "alerts.yml", folder)
    (folder / "targets.json").symlink_to(router_graph.state_dir / "prometheus-targets.json")
    address = f"127.0.0.1:{free_port()}"

    def api(path, **query):
        return json.loads(http_get(f"http://{address}/api/v1/{path}?{urlencode(query)}"))["data"]

    def is_scraping():
        try:
            return len(api("query", query="up")["result"]) == 5
        except OSError:
            return False

    command = [program("prometheus", "prometheus"), "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            wait_until(is_scraping, "Prometheus to scrape", 60)
            yield api
        finally:
            server.kill()


def test_every_target_is_up(prometheus, router_graph):
    targets = prometheus("targets")["activeTargets"]
    found = {t["labels"]["worker"]: (t["labels"]["role"], t["health"]) for t in targets}
    members = router_graph.members()
    del members["frontend-gateway"]  # it has no series of its own
    assert found == {name: (each.role, "up") for name, each in members.items()}


def test_every_dashboard_query_returns_numbers(prometheus, router_graph):
    dashboard = json.loads((CONFIGS / "grafana" / "baton.json").read_text())
    queries = {
        target["expr"]
        .replace("$__rate_interval", "1m")
        .replace("$graph", "graph")
        .replace("$model", router_graph.model)
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    }
    assert len(queries) > 20

    def all_answered():
        Router(router_graph).ask(new_tokens(100), max_tokens=4)
        for query in list(queries):
            values = [each["value"][1] for each in prometheus("query", query=query)["result"]]
            if any(math.isfinite(float(value)) for value in values):
                queries.remove(query)
        return not queries

    wait_until(all_answered, lambda: f"data for {queries}")


def test_the_alerts_read_series_that_exist_and_none_is_raised(prometheus, router_graph):
    Router(router_graph).ask(new_tokens(100))
    rules = prometheus("rules")["groups"][0]["rules"]
    used = {name for rule in rules for name in re.findall(r"(?:baton|dynamo)_\w+", rule["query"])}

    def missing():
        return used - set(prometheus("label/__name__/values"))

    wait_until(lambda: not missing(), missing)
    rules = prometheus("rules")["groups"][0]["rules"]
    assert {(rule["health"], rule["state"]) for rule in rules} == {("ok", "inactive")}, rules


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
def test_promtool_finds_nothing_in_our_series_and_their_labels_are_bounded(router_graph, name):
    metrics = router_graph.metrics(name)
    ours = re.findall(r"^(?:# \w+ )?baton_.*\n", metrics.text, re.MULTILINE)
    command = [program("promtool", "prometheus"), "check", "metrics"]
    result = subprocess.run(
        command, input="".join(ours), capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    samples = [sample for sample in metrics.samples if sample.name.startswith("baton_")]
    labels = {label for sample in samples for label in sample.labels}
    always = {"model", "state", "source", "outcome", "reason", "direction", "role", "le"}
    has_pulled = metrics.value("baton_kv_transfer_bytes_total") > 0
    assert labels == always | ({"transport", "path"} if has_pulled else set())
    page = (ROOT / "docs/reference/metrics.md").read_text()
    documented = set(re.findall(r"`(baton_\w+)`", page))
    assert {line.split()[2] for line in ours if line.startswith("# TYPE")} <= documented
