from prometheus_client.parser import text_string_to_metric_families

from baton.contract import End, LoadSnapshot, TransferReport
from baton.worker.metrics import WorkerMetrics
from tests.support.scripted_client import ScriptedClient

MODEL = 'a "name"\nwith \\ in it'


def scrape(metrics):
    found = {}
    for family in text_string_to_metric_families(metrics.render()):
        for name, labels, value, *_ in family.samples:
            assert not name.startswith("baton_") or labels.pop("model") == MODEL
            found[name, *labels.values()] = value
    return found


def test_a_scrape_shows_the_latest_state_and_the_totals():
    client = ScriptedClient()
    metrics = WorkerMetrics(client, MODEL)
    client.emit(transfers=(TransferReport("ok", 100, 0.25),), native_metrics="trtllm_steps 1\n")
    load = LoadSnapshot({"free": 3, "leased": 1}, {"running": 2}, {"transferred": 9}, 5)
    client.emit(
        End("nobody", 0, "stop"),
        transfers=(TransferReport("ok", 50, 0.5), TransferReport("cancelled")),
        load=load,
    )
    expected = {
        ("baton_kv_blocks", "free"): 3,
        ("baton_kv_blocks", "leased"): 1,
        ("baton_requests", "running"): 2,
        ("baton_prompt_tokens_total", "transferred"): 9,
        ("baton_generated_tokens_total",): 5,
        ("baton_kv_transfers_total", "ok"): 2,
        ("baton_kv_transfers_total", "cancelled"): 1,
        ("baton_kv_transfers_total", "recomputed"): 0,
        ("baton_kv_transfer_bytes_total",): 150,
        ("baton_kv_transfer_seconds_count",): 2,
        ("baton_kv_transfer_seconds_sum",): 0.75,
        ("baton_dropped_frames_total", "late"): 1,
        ("trtllm_steps",): 1,
    }
    found = scrape(metrics)
    assert {key: found[key] for key in expected} == expected
    assert ("baton_kv_blocks", "cached") not in found, "the engine did not report it"
