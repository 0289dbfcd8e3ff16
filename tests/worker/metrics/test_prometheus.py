from prometheus_client.parser import text_string_to_metric_families

from baton.contract import End, LoadSnapshot, Request, Sampling, StepReport, Tokens, TransferReport
from baton.worker.metrics.prometheus import WorkerMetrics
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


def test_the_host_cache_has_series_only_where_it_is_on():
    def host_series():
        return {key: n for key, n in scrape(metrics).items() if key[0].startswith("baton_kv_host")}

    client = ScriptedClient()
    metrics = WorkerMetrics(client, MODEL)
    client.emit(load=LoadSnapshot({"free": 3}))
    assert "baton_kv_host" not in metrics.render()
    blocks, copies = {"free": 1, "cached": 7}, {"stored": 9, "loaded": 0}
    client.emit(load=LoadSnapshot(host_blocks=blocks, host_copies=copies))
    assert host_series() == {
        ("baton_kv_host_cache_blocks", "free"): 1,
        ("baton_kv_host_cache_blocks", "cached"): 7,
        ("baton_kv_host_blocks_total", "stored"): 9,
        ("baton_kv_host_blocks_total", "loaded"): 0,
    }
    assert 'baton_kv_host_blocks_total{direction="stored",' in metrics.render()


async def test_latencies_count_each_gap_of_each_choice_and_no_probe():
    client = ScriptedClient()
    metrics = WorkerMetrics(client, MODEL)
    client.submit(Request("a", (1,), Sampling(n=2)))
    client.submit(Request("probe", (1,), probe=True))
    client.emit(Tokens("a", 0, (5,)), Tokens("a", 1, (5,), 1), Tokens("probe", 0, (5,)))
    client.emit(
        Tokens("a", 2, (5, 6, 7)),
        steps=(StepReport(0.004, 2), StepReport(100, 1)),
        queue_seconds=(0.5,),
        load=LoadSnapshot(totals={"preemptions": 4, "expired_leases": 2}),
    )
    expected = {
        ("baton_time_to_first_token_seconds_count",): 1,
        ("baton_inter_token_latency_seconds_count",): 3,
        ("baton_queue_time_seconds_bucket", "0.3"): 0,
        ("baton_queue_time_seconds_bucket", "0.5"): 1,
        ("baton_step_time_seconds_bucket", "70.0"): 1,
        ("baton_step_time_seconds_count",): 2,
        ("baton_batch_size_sum",): 3,
        ("baton_preemptions_total",): 4,
        ("baton_kv_expired_leases_total",): 2,
    }
    found = scrape(metrics)
    assert {key: found[key] for key in expected} == expected
    assert ("baton_kv_evicted_blocks_total",) not in found, "the engine did not report it"
