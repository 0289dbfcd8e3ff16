import json

import pytest

from baton.errors import BatonError
from baton.graph.supervisor.prometheus_targets import PrometheusTargets
from baton.runtime.members import Member
from baton.runtime.state import StateDir


def test_a_target_follows_its_worker_and_stays_while_that_is_down(tmp_path):
    def listed(state, port=None):
        url = port and f"http://[::1]:{port}/metrics"
        file.update([Member("decode-0", "decode", None, state, metrics_url=url)])
        return json.loads((tmp_path / "t.json").read_text())

    file = PrometheusTargets('a "name"', StateDir(tmp_path), tmp_path / "t.json")
    labels = {"graph": 'a "name"', "worker": "decode-0", "role": "decode"}
    assert listed("starting") == []
    assert listed("ready", 1) == listed("failed") == [{"targets": ["[::1]:1"], "labels": labels}]
    assert listed("ready", 2)[0]["targets"] == ["[::1]:2"]
    assert listed("stopped") == []


def test_a_workers_target_names_its_model_once_there_are_several(tmp_path):
    def models(*names):
        url = "http://127.0.0.1:1/metrics"
        members = [
            Member(f"w-{n}", "decode", 1, "ready", metrics_url=url, model=name)
            for n, name in enumerate(names)
        ]
        file.update([Member("frontend", "frontend", 1, "ready", metrics_url=url), *members])
        return [
            each["labels"].get("model") for each in json.loads((tmp_path / "t.json").read_text())
        ]

    file = PrometheusTargets("g", StateDir(tmp_path), tmp_path / "t.json")
    assert models("a", "a") == [None, None, None]
    assert models("a", 'b "\n') == [None, "a", 'b "\n']


def test_a_file_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(BatonError, match="cannot write Prometheus's targets"):
        PrometheusTargets("g", StateDir(tmp_path), tmp_path / "absent" / "t.json")
