"""Variables, overrides and secrets, and the text that carries a graph to another machine."""

import dataclasses
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.errors import BatonError
from baton.graph.spec.loader import parse_graph
from tests.support.plans import DECODE, by_name, graph_of, plan_of

AWKWARD = "a b\n'c' \"d\" $(e) ${F} $${G} {h: [i]} #j \\ é\xa0 "


def elsewhere(graph, environ=None):
    return parse_graph(graph.text, Path("other.yaml"), environ or graph.secret_values)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${A}", "1.10"),
        ("x-${A}-${A}", "x-1.10-1.10"),
        ("${UNSET:-http://h:1/?a, b #c}", "http://h:1/?a, b #c"),
        ("${EMPTY:-d}", "d"),
        ("${EMPTY}", ""),
        ("'${A:-d}'", "1.10"),
        ("${NULL}", "null"),
        ("$${A}", "${A}"),
        ("$A $$ $(A)", "$A $$ $(A)"),
    ],
)
def test_a_variable_is_filled_in_even_between_braces(written, value):
    environ = {"A": "1.10", "EMPTY": "", "NULL": "null"}
    assert graph_of(f"env: {{V: {written}}}  # ${{GONE}}\n{DECODE}", environ).env == {"V": value}


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("name: ${WHO}", r"g.yaml:2: name: the variable WHO is not set; export it, or write \$"),
        ("name: ${WHO-x}", r":2: name: expected \$\{NAME\}.*write \$\$\{ for"),
        ("name: ${A:-${B}}", ":2: name: .*no braces in the default"),
        ("frontend: {port: ${P:-x}}", ":2: port: expected a whole number, got 'x'"),
        ("image: a:${HF_TOKEN:-b}", ":2: image: HF_TOKEN counts as a secret"),
        ("image: ${S:-b}\nsecrets: [S]", ":2: image: S counts as a secret"),
        ("discovery: {etcd: 'http://u:p@h:1'}", ":2: address: give the credentials as variables"),
    ],
)
def test_a_bad_reference_is_named(line, error):
    with pytest.raises(BatonError, match=error):
        graph_of(DECODE + line)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text("a1 :-[]{}$,#'\"\\\n\r\t\xa0\x85é😀", min_size=1, max_size=12))
@example(AWKWARD)
@example("null")
def test_any_value_stays_text_here_and_on_another_machine(value):
    text = "env: {A: ${V}}\nworkers: {d: {role: decode, args: {served-model-name: ${V}}}}"
    graph = graph_of(text, {"V": value}, [f"env.B={value}", f"model={value}"])
    for copy in graph, elsewhere(graph, {"F": "no"}):
        assert (copy.env, copy.model) == ({"A": value, "B": value}, value)
        assert copy.groups[0].argv == (f"--served-model-name={value}",)


def test_the_text_for_another_machine_keeps_spellings_and_types_but_not_ssh():
    graph = graph_of("""
        nodes: {a: {ssh: me@a, ssh-options: [-p, 2222], env: {V: 1.10, W: "no", X: ~}}}
        workers:
          d:
            role: decode
            args: {override-engine-args: {a: [1, "2", null], b: true}, trtllm.c: null}
    """)
    there = elsewhere(graph)
    assert graph.nodes["a"].ssh_options == ("-p", "2222")
    assert (there.name, there.nodes["a"].ssh) == ("g", None)
    assert there.nodes["a"].env == {"V": "1.10", "W": "no", "X": ""}
    assert there.groups[0] == dataclasses.replace(graph.groups[0], place=there.groups[0].place)


def test_overrides_replace_add_and_remove():
    text = """
        nodes: {a: {address: "${UNSET}"}, b: {}}
        gateway: {}
        workers: {d: {role: decode, node: a, args: {max-seq-len: 9}}}
    """
    sets = ["nodes.a.address=::1", "workers.d.nodes=b,a", "frontend.port=9", "gateway=", "env.E="]
    sets += ["workers.d.args.max-seq-len=", "workers.d.args.trtllm.a.b=1", "balance.itl="]
    graph = graph_of(text, sets=sets)
    (group,) = graph.groups
    assert (graph.nodes["a"].address, group.nodes, group.replicas) == ("::1", ("b", "a"), 2)
    assert (graph.frontend_argv, group.argv) == (("--port=9",), ("--trtllm.a.b=1",))
    assert (graph.gateway_argv, graph.balance_argv, graph.env) == (None, None, {"E": ""})


def test_an_override_changes_one_use_of_an_anchor():
    text = "x-a: &a {role: decode, args: {max-seq-len: 9}}\nworkers: {d: *a, e: {<<: *a}}"
    graph = graph_of(text, sets=["workers.e.args.max-seq-len=5"])
    assert [group.argv for group in graph.groups] == [("--max-seq-len=9",), ("--max-seq-len=5",)]


@pytest.mark.parametrize(
    ("assignment", "error"),
    [
        ("name", "--set name: expected PATH=VALUE"),
        ("a..b=1", "expected PATH=VALUE"),
        ("workers.dd.replicas=2", "no 'dd' under `workers`; did you mean 'd'"),
        ("workers.d.replica=2", "--set workers.d.replica: unknown key 'replica'.*replicas"),
        ("workers.d.replicas=x", "--set workers.d.replicas: replicas: expected a whole"),
        ("model.x=1", "model has no keys below it"),
    ],
)
def test_a_bad_override_is_named(assignment, error):
    with pytest.raises(BatonError, match=error):
        graph_of(DECODE, sets=[assignment])


SECRETIVE = """
    secrets: {HF_TOKEN: {name: hub, key: token}, LICENCE: shop}
    gateway: {api-key: s3cret-1}
    workers:
      d:
        role: decode
        env:
          HUB: ${HF_TOKEN}
          HF_TOKEN: s3cret-2
          HEADER: Bearer ${OTHER_KEY}
          PROXY: http://me:s3cret-5@proxy
          HF_HUB_DISABLE_IMPLICIT_TOKEN: 1
"""


def test_secrets_reach_their_processes_and_no_text_or_command_line():
    plan = plan_of(SECRETIVE, {"HF_TOKEN": "s3cret-3", "OTHER_KEY": "s3cret-4"})
    worker, gateway, frontend = (by_name(plan)[name] for name in ("d-0", "gateway", "frontend"))
    expected = {"HUB": "s3cret-3", "HF_TOKEN": "s3cret-2", "HEADER": "Bearer s3cret-4"}
    assert expected.items() <= worker.env.items()
    assert (gateway.env["BATON_API_KEY"], frontend.env) == ("s3cret-1", {"HF_TOKEN": "s3cret-3"})
    assert worker.public_env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] == "1"
    shown = [plan.graph.text, plan, *(launch.public_env for launch in plan.local_launches)]
    assert "s3cret" not in repr(shown)
    there = elsewhere(plan.graph)
    values = {name: secret.value for name, secret in there.groups[0].secrets.items()}
    assert values == expected | {"PROXY": "http://me:s3cret-5@proxy"}
    assert there.api_key.value == "s3cret-1"


def test_a_secret_needs_its_value_only_where_it_runs():
    secrets = by_name(plan_of(SECRETIVE, gpus=None))["d-0"].secrets
    assert (secrets["HUB"].name, secrets["HUB"].key) == ("hub", "token")
    assert (secrets["LICENCE"].name, secrets["LICENCE"].key) == ("shop", "LICENCE")
    with pytest.raises(BatonError, match=":7: HUB: the variable HF_TOKEN is not set"):
        plan_of(SECRETIVE)


def test_an_empty_variable_does_not_open_the_gateway():
    with pytest.raises(BatonError, match=":2: api-key: the variable K is empty"):
        plan_of(DECODE + "gateway: {api-key: ${K}}", {"K": ""})
    with pytest.raises(BatonError, match="BATON_API_KEY is not set"):
        plan_of(DECODE + "gateway:\nsecrets: [BATON_API_KEY]")
    assert not by_name(plan_of(DECODE + "gateway: {api-key: ${K:-}}"))["gateway"].env[
        "BATON_API_KEY"
    ]


def test_what_this_machines_variables_decide_reaches_the_other_nodes():
    environ = {"BATON_API_KEY": "s3cret", "ETCD_ENDPOINTS": "http://a:1,http://b:2"}
    there = elsewhere(graph_of(DECODE + "gateway:\nnodes: {a: {}}", environ))
    assert there.api_key.value == "s3cret"
    assert (there.discovery.etcd.urls, there.discovery.etcd.started) == (
        ("http://a:1", "http://b:2"),
        False,
    )
