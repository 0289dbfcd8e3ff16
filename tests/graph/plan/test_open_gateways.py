"""The gateways that take the frontends' ports, and `gateway: off`."""

import pytest

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.gateways.settings import GatewaySettings
from baton.graph.plan.launch_plan import rescale
from baton.graph.plan.open_gateways import with_open_gateways
from baton.graph.spec.loader import parse_graph
from baton.settings.schema.flags import parse
from tests.support.plans import DECODE, by_name, graph_of, plan_of

KEY = {"BATON_API_KEY": "k"}


def gateway_of(plan, name, environ=None):
    launch = by_name(plan)[name]
    return parse(GatewaySettings, launch.argv, launch.environ(environ or {}))


@pytest.mark.parametrize(
    "text, sets, is_open, is_guarded",
    [
        ("", (), True, False),
        *((f"gateway: {value}", (), True, True) for value in ("", "{}", "{port: 1}")),
        *((f"gateway: {value}", (), False, False) for value in ("off", "OFF", "'off'", "false")),
        ("gateway: ${UNSET:-off}", (), False, False),
        ("gateway: {port: 1}", ["gateway=off"], False, False),
        ("gateway: off", ["gateway="], True, False),
    ],
)
def test_only_off_leaves_the_frontend_bare_on_every_node(text, sets, is_open, is_guarded):
    here = graph_of(DECODE + text, KEY, sets)
    for graph in (here, parse_graph(here.text, here.path, here.secret_values)):
        assert (graph.has_open_gateways, graph.gateway_argv is not None) == (is_open, is_guarded)
        assert (graph.api_key is not None) == is_guarded


@pytest.mark.parametrize("text", ["gateway: {open: true}", "frontend: {inner-port: 1}"])
def test_a_graph_cannot_set_what_baton_arranges(text):
    with pytest.raises(BatonError, match=r":2: .* cannot be set here"):
        graph_of(DECODE + text)


def test_it_takes_the_frontends_address_and_settings_but_no_key():
    text = DECODE + "frontend: {port: 9000, drain-seconds: 7, log-json: true}"
    environ = KEY | {"DYN_HTTP_HOST": "::"}
    plan = with_open_gateways(plan_of(text, environ), {"frontend": 5})
    gateway = gateway_of(plan, "frontend-gateway", environ)
    assert (gateway.open, gateway.host, gateway.port, gateway.api_key) == (True, "::", 9000, None)
    assert (gateway.drain_seconds, gateway.log_json, gateway.exposure_warning()) == (7, True, None)
    assert gateway.frontend_url == ("http://127.0.0.1:5",)
    frontend = parse(FrontendSettings, by_name(plan)["frontend"].argv, environ)
    assert frontend == plan.frontend and frontend.own_address == ("127.0.0.1", 5)


@pytest.mark.parametrize(
    "text, megabytes",
    [
        (DECODE, 45),
        (DECODE + "frontend: {env: {DYN_HTTP_BODY_LIMIT_MB: 200}}", 200),
        (DECODE + "env: {DYN_HTTP_BODY_LIMIT_MB: many}", 45),
        ("workers: {d: {role: decode, args: {modality: multimodal}}}", None),
    ],
)
def test_it_takes_bodies_as_large_as_the_frontend_does(text, megabytes):
    plan = with_open_gateways(plan_of(text), {"frontend": 5})
    expected = megabytes or int(by_name(plan)["frontend"].env["DYN_HTTP_BODY_LIMIT_MB"])
    assert gateway_of(plan, "frontend-gateway").max_body_mb == expected


def test_scaling_leaves_the_frontend_and_its_gateway_as_they_are():
    plan = with_open_gateways(plan_of(DECODE), {"frontend": 5})
    larger = rescale(plan, "d", 2)
    assert (larger.launches[:-1], larger.launches[-1].name) == (plan.launches, "d-1")
    assert larger.frontend.inner_port == 5


def test_each_replica_keeps_its_port_and_the_guarded_gateway_goes_straight_to_them():
    text = "nodes: {a: {}, b: {}}\nfrontend: {nodes: [a, b], replicas: 3}\ngateway: {}"
    plan = with_open_gateways(plan_of(DECODE + text, node="a"), {"frontend-0": 5, "frontend-2": 6})
    names = [launch.name for launch in plan.local_launches if launch.module == "baton.gateways"]
    gateways = {name: gateway_of(plan, name) for name in names}
    five, six = "http://127.0.0.1:5", "http://127.0.0.1:6"
    assert {name: (each.port, each.frontend_url) for name, each in gateways.items()} == {
        "frontend-0-gateway": (8000, (five,)),
        "frontend-2-gateway": (8001, (six,)),
        "gateway-0": (8080, (five, six)),
    }
