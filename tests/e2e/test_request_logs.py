"""What requests leave in the log of a graph with the default flags."""

import uuid

from tests.support.gateways import KEY, GatewayClient, running_gateway
from tests.support.graphs import LETTERS
from tests.support.processes import run_module, wait_until

SECRET = "swordfish"
FORGED = "x\n12:00:00 ERROR forged \x1b[31m"
SERVED = [
    {},
    {"n": 2},
    {"stream": True},
    {"guided_regex": "[a-z]+"},
    {"stop": ["a", "e", "i", "o"], "max_tokens": 200, "seed": 1, **LETTERS},
]
REFUSED = [
    ({"model": None}, "gateway", "model is required"),
    ({"model": FORGED}, "frontend", "was not found"),
    ({"temperature": 9}, "frontend", "Temperature must be between 0 and 2"),
    ({"prompt": {"text": SECRET}}, "", "prompt is invalid"),
    ({"prompt": [5, 999999]}, "prefill", "the prompt has token id 999999"),
    ({"guided_regex": f"({FORGED}"}, "prefill", "the regex guide is not valid"),
    ({"min_tokens": 50, "stream": True}, "decode", "min_tokens is 50"),
]


def post(graph, fields, headers=None, client=None):
    body = {"model": graph.model, "prompt": SECRET, "max_tokens": 4} | fields
    return (client or GatewayClient(graph.port, None)).post("/v1/completions", body, headers)


def lines_after(graph, act):
    """A refusal marks each end of the part of the log that `act` causes."""

    def mark():
        graph.wait_until_idle()
        post(graph, {"model": None}, {"x-request-id": (name := uuid.uuid4().hex)})
        graph.wait_for_output(f"{name}\n")
        return next(n for n, line in enumerate(graph.output.splitlines()) if name in line)

    start, result, end = mark(), act(), mark()
    return result, graph.output.splitlines()[start + 1 : end]


def logs(graph, *words):
    result = run_module("baton", "logs", *words, "--state-dir", graph.state_dir)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_served_request_logs_nothing_once_its_transport_is_named(tiny_graph):
    post(tiny_graph, {})
    tiny_graph.wait_for_output("Handoffs use ")
    replies, lines = lines_after(tiny_graph, lambda: [post(tiny_graph, each) for each in SERVED])
    assert {reply.status for reply in replies} == {200} and lines == []
    (sample,) = [
        s for s in tiny_graph.metrics("decode-0").samples if s.name == "baton_kv_transport"
    ]
    assert "/" in sample.labels["transport"]  # as in UCX's names
    assert tiny_graph.output.count(f"Handoffs use {sample.labels['transport']}") == 1


def test_a_refusal_is_one_line_that_the_id_of_its_reply_finds(tiny_graph):
    replies, lines = lines_after(tiny_graph, lambda: [post(tiny_graph, r[0]) for r in REFUSED])
    for reply, line, (_, source, reason) in zip(replies, lines, REFUSED, strict=True):
        assert f" INFO Refused a request: status={reply.status} " in line
        assert reason in line and f" by={source}" in line
        assert line.endswith(f"request_id={reply.headers['x-request-id']}")
        assert line.isprintable() and len(line) < 450 and SECRET not in line
        assert b"refused by" not in reply.body
    (found,) = logs(tiny_graph, "--request", replies[-1].headers["x-request-id"])
    assert found.endswith(lines[-1].partition(" INFO ")[2])


def test_a_question_about_an_unknown_model_and_a_chosen_id_are_no_faults(tiny_graph):
    def act():
        assert post(tiny_graph, {}, {"x-dynamo-request-id": str(uuid.uuid4())}).status == 200
        for path in ("/v1/models/absent/ready", "/v1/models/absent"):
            assert GatewayClient(tiny_graph.port, None).get(path).status == 404

    post(tiny_graph, {})
    tiny_graph.wait_for_output("Handoffs use ")
    _, (line,) = lines_after(tiny_graph, act)
    assert " INFO Refused a request: status=404 " in line


def test_two_gateways_in_a_row_write_one_line(tiny_graph, tmp_path):
    def act():
        assert post(tiny_graph, {"temperature": 9}, {"x-request-id": "far"}, outer).status == 400
        assert post(tiny_graph, {}, {"Authorization": f"Bearer {SECRET}"}, outer).status == 401

    with running_gateway(tmp_path, [tiny_graph.url]) as outer:
        _, (inner_line,) = lines_after(tiny_graph, act)
        wait_until(lambda: "status=401" in outer.output, "the line of a wrong key")
    assert inner_line.endswith("request_id=far") and outer.output.count("Refused") == 1
    assert SECRET not in outer.output and KEY not in outer.output


def test_a_client_does_not_choose_the_frontends_id_by_accident(tiny_graph):
    chosen = str(uuid.uuid4())
    assert chosen not in post(tiny_graph, {}, {"request-id": chosen}).json()["id"]
