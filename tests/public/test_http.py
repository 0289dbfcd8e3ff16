"""Clients and dashboards that use the released routes and metrics keep working."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.contract import LoadSnapshot
from tests.support.gateways import running_gateway
from tests.support.public import listed, worker_metrics_page
from tests.support.scripted_frontend import ScriptedFrontend

LOAD = LoadSnapshot(
    blocks=dict.fromkeys(["free", "cached", "active", "leased"], 1),
    requests=dict.fromkeys(["waiting", "transferring", "running"], 1),
    prompt_tokens=dict.fromkeys(["computed", "cached", "transferred"], 1),
    totals=dict.fromkeys(["preemptions", "evictions", "expired_leases", "image_fallbacks"], 1),
    images=dict.fromkeys(["encoded", "cached", "transferred"], 1),
)


@pytest.mark.parametrize("line", listed("metrics.txt"), ids=lambda line: line.split()[0])
def test_a_released_metric_is_exported_with_its_type_and_labels(line):
    name, kind, *labels = line.split()
    series = f"{name}_bucket" if kind == "histogram" else name
    samples = [
        sample
        for family in text_string_to_metric_families(worker_metrics_page(LOAD))
        for sample in family.samples
        if (family.type, sample.name) == (kind, series)
    ]
    for label in ["model=model", *labels]:
        key, values = label.split("=")
        assert {sample.labels[key] for sample in samples} >= set(values.split(","))


def test_the_gateway_serves_every_released_route(tmp_path):
    with ScriptedFrontend() as frontend, running_gateway(tmp_path, [frontend.url]) as gateway:

        def is_served(route):
            method, path = route.split()
            # A route that needs a body refuses this one, which shows that it is there.
            reply = gateway.request(method, path, {} if method == "POST" else None)
            return reply.status in ((200, 400) if method == "POST" else (200,))

        assert [route for route in listed("routes.txt") if not is_served(route)] == []
        assert not is_served("POST /v2/models/ensemble/no_such_action")
