"""The graph that `baton serve` makes of its flags and its machine."""

import shlex
from pathlib import Path

import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.serve.choice import choose_graph
from baton.graph.serve.settings import ServeSettings
from baton.graph.spec.loader import parse_graph
from baton.settings.schema.flags import parse


def choose(line, *more, gpus=0, env=None):
    argv, env = [*shlex.split(line), *more, "--engine=builtin"], env or {}
    hardware = Hardware(2, tuple(map(str, range(gpus))))
    return choose_graph(argv, parse(ServeSettings, argv, env), hardware, env)


@pytest.mark.parametrize(
    ("flags", "gpus", "roles", "words"),
    [
        ("", 0, "aggregated", "take turns on the CPU"),
        ("", 1, "aggregated", "take turns on the GPU"),
        ("", 8, "prefill decode", "on 2 of the 8 GPUs"),
        ("-tp 2", 3, "aggregated", "take turns on the GPUs"),
        ("-tp 2 --gpu-memory-utilization 0.9", 4, "prefill decode", "on 4 of the 4 GPUs"),
        ("--device cpu", 2, "aggregated", "CPU"),
        ("--device cuda:1", 2, "aggregated", "GPU"),
        ("--no-split", 2, "aggregated", "as --no-split asks"),
        ("-dp 2", 2, "aggregated aggregated", "2 aggregated workers"),
        ("--split --replicas 2", 0, "prefill prefill decode decode", "2 prefill and 2 decode"),
    ],
)
def test_it_splits_where_each_side_has_its_own_gpus(flags, gpus, roles, words):
    plan, description = choose(f"m {flags}", gpus=gpus)
    assert [worker.role for worker in plan.workers] == roles.split()
    assert words in description


@pytest.mark.parametrize("line", ["m --port 81", "--port 81 m", "--model-path m --port=81"])
def test_the_model_may_stand_anywhere(line):
    plan = choose(line).plan
    assert (plan.workers[0].settings.model, plan.frontend.port) == ("m", 81)


def test_each_flag_reaches_the_processes_that_need_it():
    plan = choose(
        "m --host 0.0.0.0 --namespace n --enable-log-requests --max_model_len 1K --enforce-eager "
        "--logits-processor a:b --logits-processor c:d --trtllm.max_batch_size 3"
    ).plan
    frontend, settings = plan.frontend, plan.workers[0].settings
    assert (frontend.host, frontend.namespace, frontend.log_requests) == ("0.0.0.0", "n", True)
    assert (settings.namespace, settings.max_seq_len, settings.max_batch_size) == ("n", 1024, 3)
    assert settings.logits_processor == ("a:b", "c:d")
    assert settings.log_requests and settings.enforce_eager


@pytest.mark.parametrize("text", ["${HF_TOKEN}", "$${a", "NuLL", "1e3", "a: #b\n- '\"", "\udcff"])
def test_text_stays_text_also_in_the_printed_graph(text):
    plan = choose("", text, f"--served-model-name={text}", "--dry-run").plan
    again = make_plan(parse_graph(plan.graph.text, Path("g.yaml"), {}), None, {})
    for worker in (*plan.workers, *again.workers):
        assert (worker.settings.model, worker.served_model_name) == (text, text)


@pytest.mark.parametrize(
    ("flags", "env"), [("--api-key swordfish", {}), ("", {"VLLM_API_KEY": "swordfish"})]
)
def test_a_key_guards_the_port_that_was_asked_for(flags, env):
    plan = choose(f"m --host 0.0.0.0 --port 81 {flags}", env=env).plan
    (gateway,) = plan.nearest("gateway")
    assert (gateway.host, gateway.port, plan.frontend.host) == ("0.0.0.0", 81, "127.0.0.1")
    assert gateway.env["BATON_API_KEY"] == "swordfish"
    assert "swordfish" not in plan.graph.text + str([launch.argv for launch in plan.launches])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("m --api-key ''", "--api-key is empty"),
        ("m other", "unexpected argument 'other'"),
        ("m --model other", "unexpected argument 'm'"),
        ("m --max-model-length 4", "unknown flag --max-model-length; did you mean '--max-model-l"),
        ("m --tp 2 --tensor-parallel-size 2", "--tensor-parallel-size and --tp are one setting"),
        ("m --disaggregation-mode decode", "--disaggregation-mode: .* --split"),
        ("m --tool-call-parser hermez", "--dyn-tool-call-parser: .* did you mean 'hermes'"),
        ("m --ssl-certfile a.pem", "gateway: TLS needs both"),
        ("m -tp 2", "too few GPUs on this machine"),
    ],
)
def test_a_mistake_is_named_with_no_line_of_a_file(line, message):
    with pytest.raises(BatonError, match=f"^{message}"):
        choose(line, gpus=1)
