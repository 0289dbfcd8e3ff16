"""Each alert fires on the fault that it is for, as Prometheus's own rule tester judges."""

import subprocess

import yaml

from tests.support.processes import ROOT
from tests.support.programs import program

RULES = ROOT / "configs" / "prometheus" / "alerts.yml"

# A series's first value, and its growth in a minute.
FAULTS = {
    "BatonProcessDown": {'up{job="baton"}': (0, 0)},
    "BatonModelNotReady": {"dynamo_frontend_model_ready": (0, 0)},
    "BatonRequestsFailing": {
        'dynamo_frontend_requests_total{status="error", error_type="internal"}': (0, 5),
        'dynamo_frontend_requests_total{status="success"}': (0, 95),
    },
    "BatonHandoffsRecomputed": {
        'baton_kv_transfers_total{outcome="recomputed"}': (0, 5),
        'baton_kv_transfers_total{outcome="ok"}': (0, 95),
    },
    "BatonSlowTransport": {
        "baton_kv_transfer_bytes_total": (0, 10**9),
        "baton_kv_transfer_seconds_sum": (0, 10),
        "baton_kv_transfer_seconds_count": (0, 20),
    },
    "BatonLeasesExpiring": {"baton_kv_expired_leases_total": (0, 1)},
    "BatonBlocksLeaked": {
        'baton_kv_blocks{state="active"}': (7, 0),
        "baton_requests": (0, 0),
        "baton_prompt_tokens_total": (900, 0),
    },
    "BatonPreempting": {"baton_preemptions_total": (0, 30)},
    "BatonLongQueue": {
        'baton_queue_time_seconds_bucket{le="5"}': (0, 1),
        'baton_queue_time_seconds_bucket{le="20"}': (0, 10),
        'baton_queue_time_seconds_bucket{le="+Inf"}': (0, 10),
    },
    "BatonKvEventsRejected": {
        'dynamo_component_kv_cache_events_applied{status="parent_block_not_found"}': (0, 1)
    },
    "BatonRouterBlind": {
        "dynamo_component_router_kv_hit_rate_sum": (0, 0),
        "dynamo_component_router_kv_hit_rate_count": (0, 50),
        'baton_prompt_tokens_total{source="cached"}': (0, 500),
        'baton_prompt_tokens_total{source="computed"}': (0, 500),
    },
}


def case(alert, series):
    firing = {"labels": f'{{alertname="{alert}"}}', "value": 1}
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [
            {"series": name, "values": f"{first}+{growth}x20"}
            for name, (first, growth) in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": [firing]}],
    }


def test_each_fault_raises_its_alert_and_no_other(tmp_path):
    (rules,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in rules["rules"]] == list(FAULTS)
    cases = {"rule_files": [str(RULES)], "tests": [case(*each) for each in FAULTS.items()]}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    command = [program("promtool", "prometheus"), "test", "rules", tmp_path / "cases.yml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
