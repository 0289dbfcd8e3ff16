import logging

import pytest
from prometheus_client import CollectorRegistry

from baton.contract import TransferReport
from baton.worker.metrics.transports import TransportMonitor


@pytest.mark.parametrize(
    ("is_direct", "path", "level"),
    [(True, "direct", "INFO"), (False, "staged", "WARNING"), (None, "unknown", "INFO")],
)
def test_a_transport_is_named_once(caplog, is_direct, path, level):
    caplog.set_level(logging.INFO, "baton")
    monitor = TransportMonitor("m", registry := CollectorRegistry())
    for _ in range(20):
        monitor.observe(TransferReport("ok", 1000, 0.001, "tcp/lo", is_direct))
    (record,) = caplog.records
    assert record.levelname == level and record.message.startswith("Handoffs use tcp/lo")
    labels = {"model": "m", "transport": "tcp/lo", "path": path}
    assert registry.get_sample_value("baton_kv_transport", labels) == 1


def test_slow_pulls_are_warned_of_now_and_then_and_one_stall_is_not(caplog):
    now = 0
    monitor = TransportMonitor("m", CollectorRegistry(), lambda: now)

    def warnings_after(*seconds):
        for each in seconds:
            monitor.observe(TransferReport("ok", 50_000_000, each, "rc_mlx5", True))
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    assert warnings_after(9, *[0.01] * 20) == []
    (warning,) = warnings_after(*[0.5] * 20)
    assert "slow over rc_mlx5: a pull takes 500 ms, at 100 MB/s" in warning
    now = 601
    assert len(warnings_after(0.5)) == 2
