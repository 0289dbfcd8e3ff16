"""What an apply replaces, and in which order, for graphs that are only planned."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from baton.errors import BatonError
from baton.graph.apply.changes import clashes, compare, in_words
from baton.graph.apply.fixed import keys_that_need_a_restart
from baton.graph.apply.replicas import describe
from baton.graph.apply.schedule import NoRoomError, fit
from baton.graph.plan.served_models import check_suffixes_served
from tests.support.plans import plan_of


def graph(prefill=1, decode=1, both="", on_decode="", more=""):
    args = f"engine: builtin, {both}"
    return (
        f"workers:\n  p: {{role: prefill, replicas: {prefill}, args: {{{args}}}}}\n"
        f"  d: {{role: decode, replicas: {decode}, args: {{{args}{on_decode}}}}}\n{more}"
    )


FLAG, WEIGHTS = "max-batch-size: 7, ", "revision: new, "
SECOND = "  s: {role: aggregated, model: second, args: {engine: builtin}}"


def workers(text, gpus="", suffix=""):
    plan = plan_of(text, gpus=gpus, suffixes={"m": suffix})
    return [describe(plan, launch) for launch in plan.launches if launch.worker]


def steps(before, after, gpus="", suffix=""):
    wanted = workers(after, gpus, suffix)
    _, found = fit(compare(workers(before, gpus), wanted, is_balanced=False), wanted)
    return [" ".join([step.action, *(each.name for each in step.workers)]) for step in found]


@pytest.mark.parametrize(
    ("after", "gpus", "expected"),
    [
        (graph(), "01", []),
        (graph(on_decode=FLAG), "", ["start d-0", "stop d-0"]),
        (graph(decode=2), "012", ["start d-1"]),
        (graph(prefill=0), "01", ["stop p-0"]),
        (graph(both=FLAG), "0123", ["start d-0 p-0", "stop p-0 d-0"]),
        (graph(both=FLAG), "012", ["start d-0", "stop d-0", "start p-0", "stop p-0"]),
        (graph(both=FLAG), "0", ["stop p-0", "start d-0", "stop d-0", "start p-0"]),
        (graph(on_decode=FLAG), "01", ["stop p-0", "start d-0", "stop d-0", "start p-0"]),
    ],
)
def test_new_workers_start_first_where_there_is_room(after, gpus, expected):
    assert steps(graph(), after, gpus) == expected


def test_a_worker_gives_up_part_of_its_gpu_to_a_second_model():
    wanted = workers(graph(more=SECOND), "01")
    changes, _ = fit(compare(workers(graph(), "01"), wanted, is_balanced=False), wanted)
    assert in_words(changes) == [
        "serve the model second",
        "replace p-0: it must do with less of its GPU's memory",
        "add s-0",
    ]


@pytest.mark.parametrize(
    ("args", "gpus", "words"),
    [
        ("", "0", "GPU 0 is taken by d-0.*`gpu-memory-share`.*second replica"),
        ("control-port: 9000, ", "", "port 9000 is taken by d-0.*without a fixed port"),
    ],
)
def test_the_only_worker_is_not_stopped_to_make_room(args, gpus, words):
    with pytest.raises(NoRoomError, match=words):
        steps(graph(0, on_decode=args), graph(0, on_decode=args + FLAG), gpus)


@pytest.mark.parametrize("seed", range(4))
def test_at_every_step_the_workers_fit_and_one_of_them_can_answer(seed):
    chance, fitted = random.Random(seed), 0
    for _ in range(25):
        gpus, alone = "0123"[: chance.randint(1, 4)], chance.random() < 0.5
        sizes = [(chance.randint(1, 3), chance.randint(1, 3)) for _ in range(2)]
        change, suffix = chance.choice([("", ""), (FLAG, ""), (WEIGHTS, "new")])
        running = workers(graph(*sizes[0]), gpus)
        wanted = workers(graph(*sizes[1], both=change), gpus, suffix)
        running, wanted = ([replace(w, serves_alone=alone) for w in x] for x in (running, wanted))
        try:
            _, found = fit(compare(running, wanted, is_balanced=False), wanted)
        except NoRoomError:
            continue
        fitted += 1
        for step in found:
            for worker in step.workers:
                running.append(worker) if step.action == "start" else running.remove(worker)
            for gpu in gpus:
                assert sum(each.gpu_share for each in running if gpu in each.gpus) < 1.001
            roles = {(each.namespace, each.role) for each in running}
            assert any(
                role == "decode" and (alone or (namespace, "prefill") in roles)
                for namespace, role in roles
            )
        assert Counter((w.name, w.endpoint, *w.traits.values()) for w in running) == Counter(
            (w.name, w.endpoint, *w.traits.values()) for w in wanted
        )
    assert fitted > 12


@pytest.mark.parametrize(
    ("after", "trait"),
    [
        (graph(both=FLAG), None),
        (graph(both=WEIGHTS), "revision"),
        (graph(both="kv-block-size: 16"), "kv-block-size"),
        (graph(on_decode="dyn-tool-call-parser: hermes"), "dyn-tool-call-parser"),
        (graph(prefill=0).replace("role: decode", "role: aggregated"), "role"),
    ],
)
def test_workers_that_would_answer_differently_cannot_share_a_namespace(after, trait):
    assert clashes(workers(graph()), workers(after)).get("m") == trait
    assert clashes(workers(graph()), workers(after, suffix="new")) == {}


def test_in_a_shared_etcd_new_weights_need_a_frontend_with_a_prefix():
    shared = graph(more="discovery: {etcd: 127.0.0.1:2379}\nenv: {DYN_NAMESPACE: prod}\n")
    check_suffixes_served(plan_of(shared))
    with pytest.raises(BatonError, match="`namespace-prefix: prod`"):
        check_suffixes_served(plan_of(shared, suffixes={"m": "new"}))
    with_prefix = f"{shared}frontend: {{namespace-prefix: prod}}"
    check_suffixes_served(plan_of(with_prefix, suffixes={"m": "new"}))


def test_weights_and_templates_that_are_overwritten_count_as_changed(tmp_path):
    text = (
        f"workers: {{d: {{role: decode, model: {tmp_path}, "
        f"args: {{custom-jinja-template: {tmp_path}/chat.txt}}}}}}"
    )
    (tmp_path / "chat.txt").write_text("one")
    before = workers(text)
    (tmp_path / "notes.md").write_text("no part of the model")
    assert clashes(before, workers(text)) == {}
    (tmp_path / "chat.txt").write_text("two")
    assert list(clashes(before, workers(text)).values()) == ["the content of custom-jinja-template"]
    (tmp_path / "model.safetensors").write_text("new")
    assert list(clashes(before, workers(text)).values()) == ["the model's files"]


def test_a_role_goes_back_to_the_files_unless_a_balancer_chose_it():
    wanted = workers(graph(2, 1))
    running = [replace(each, role="decode") if each.name == "p-1" else each for each in wanted]
    assert in_words(compare(running, wanted, False)) == ["replace p-1: role decode -> prefill"]
    assert in_words(compare(running, wanted, True)) == []
    changed = compare(running, workers(graph(2, 1, both=FLAG)), True)
    assert [each.role for each in changed.new] == ["prefill", "decode", "decode"]


def test_what_an_unfinished_apply_left_is_kept_where_it_matches():
    old, wanted = workers(graph()), workers(graph(both=FLAG))
    running = [*old, replace(wanted[0], name="p-0.1", is_serving=False)]
    running.append(replace(wanted[1], name="d-0.1"))
    changes = compare(running, wanted, is_balanced=False)
    names = [[each.name for each in part] for part in (changes.kept, changes.old, changes.new)]
    assert names == [["d-0.1"], ["p-0", "p-0.1", "d-0"], ["p-0"]]


def test_a_changed_secret_is_named_and_not_shown():
    before, after = (
        workers(f"workers: {{d: {{role: decode, env: {{MY_TOKEN: {value}}}}}}}")
        for value in ("first-secret", "second-secret")
    )
    assert in_words(compare(before, after, False)) == ["replace d-0: a change in env.MY_TOKEN"]
    assert "-secret" not in repr(after)


@pytest.mark.parametrize(
    ("more", "keys"),
    [
        ("name: other\nheartbeat-seconds: 9\nfrontend: {router-mode: random}", []),
        ("frontend: {port: 9000}", ["frontend.port"]),
        ("frontend: {replicas: 2}", ["frontend.replicas"]),
        ("gateway: off", ["gateway"]),
        ("env: {DYN_LOG: info}", ["env.DYN_LOG"]),
        ("discovery: {etcd: {}}", ["discovery"]),
    ],
)
def test_what_needs_a_full_restart_is_named(more, keys):
    assert keys_that_need_a_restart(plan_of(graph()), plan_of(graph(more=more))) == keys


@pytest.mark.parametrize("group", ["d", "renamed"])
def test_an_encoder_that_has_the_new_value_already_hides_no_clash(group):
    encoder = "  e: {role: encode, args: {engine: builtin}}"
    before = graph(both="quantization: fp8, ", more=encoder)
    after = graph(more=encoder).replace("  d:", f"  {group}:").replace("  p:", f"  p{group}:")
    assert clashes(workers(before), workers(before)) == {}
    assert clashes(workers(before), workers(after)) == {"m": "quantization"}


def test_a_worker_that_has_loaded_overwritten_weights_hides_no_clash(tmp_path):
    text = f"workers: {{d: {{role: decode, replicas: 2, model: {tmp_path}}}}}"
    old = workers(text)
    (tmp_path / "model.safetensors").write_text("new")
    new = workers(text)
    assert list(clashes([old[0], new[1]], new).values()) == ["the model's files"]


def test_a_gateways_file_is_the_same_by_whichever_way_it_is_reached(tmp_path):
    (tmp_path / "below").mkdir()
    for name in ("a.pem", "b.pem"):
        (tmp_path / name).write_text(name)
    direct, indirect, other = (
        plan_of(graph(more=f"gateway: {{tls-cert-path: {path}, tls-key-path: {path}}}"))
        for path in (tmp_path / "a.pem", tmp_path / "below/../a.pem", tmp_path / "b.pem")
    )
    assert keys_that_need_a_restart(direct, indirect) == []
    assert keys_that_need_a_restart(direct, other) == ["gateway"]


@pytest.mark.parametrize(
    ("before", "after", "is_clash"),
    [
        ("max-num-tokens: 64, enable-chunked-prefill: false", "enable-chunked-prefill: true", True),
        ("enable-chunked-prefill: true", "max-num-tokens: 64, enable-chunked-prefill: true", False),
    ],
)
def test_a_decode_worker_that_may_now_serve_alone_has_another_model_card(before, after, is_clash):
    def planned(args):
        text = f"workers: {{d: {{role: decode, args: {{engine: trtllm, {args}}}}}}}"
        plan = plan_of(text, gpus="0", dry_run=True)
        return [describe(plan, launch) for launch in plan.launches if launch.worker]

    assert bool(clashes(planned(before), planned(after))) == is_clash


def test_a_worker_without_a_metrics_port_has_another_model_card():
    without = workers("workers: {d: {role: decode, env: {DYN_SYSTEM_PORT: -1}}}")
    usual = workers("workers: {d: {role: decode}}")
    assert clashes(without, usual) == {"m": "having a metrics port"}
    assert in_words(compare(without, usual, False)) == [
        "replace d-0: env.DYN_SYSTEM_PORT -1 -> unset"
    ]
