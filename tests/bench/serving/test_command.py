"""`baton bench` as a process, against real graphs."""

import argparse
import json
import signal

import pytest

from baton.bench import flags
from baton.cli import bench
from baton.errors import BatonError
from baton.runtime.addresses import free_port
from tests.support.processes import Running, run_module, wait_until_gone


@pytest.fixture
def graph(tiny_graph):
    return tiny_graph


@pytest.fixture
def measure(tmp_path):
    def run(flags, *more, status=0):
        path = tmp_path / "result.json"
        argv = (*flags.split(), *more, "--json", path)
        result = run_module("baton", "bench", *argv, env={"OMP_NUM_THREADS": 1})
        assert result.returncode == status, result.stderr
        return result, json.loads(path.read_text())

    return run


@pytest.mark.quick
def test_conversations_agree_with_the_workers_own_counts(graph, measure, tmp_path):
    def cached():
        return graph.metrics("prefill-0").value("baton_prompt_tokens_total", source="cached")

    before, plot = cached(), tmp_path / "plot.png"
    result, report = measure(
        "--workload multi-turn --conversations 3 --turns 2 --document-tokens 96 --ttft 60s",
        *("--state-dir", graph.state_dir, "--plot", plot),
        *("--extra-body", '{"nvext": {"extra_fields": ["worker_id"]}}'),
    )
    (run,) = report["runs"]
    summary = run["summary"]
    assert (report["format"], report["version"], run["notes"]) == ("baton-bench", 1, [])
    assert (report["settings"]["turns"], report["settings"]["concurrency"]) == (2, 4)
    assert (summary["completed"], summary["good_share"]) == (6, 1)
    assert (summary["input_tokens"], summary["output_tokens"]) == (3 * (128 + 192), 6 * 32)
    assert summary["cached_tokens"] == summary["reusable_tokens"] == cached() - before == 3 * 128
    assert run["groups"]["first turn"]["cached_tokens"] == 0
    assert all("prefill_worker_id" in outcome["nvext"]["worker_id"] for outcome in run["outcomes"])
    assert "Group: follow-up" in result.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_text_prompts_have_exact_lengths(graph, measure):
    _, report = measure(
        "--prompts text --requests 5 --rate 100 --input-tokens 5-90 --output-tokens 1-9",
        *("--url", graph.url),
    )
    lengths = [
        [(row["input_tokens"], row["output_tokens"]) for row in rows]
        for rows in (report["calls"], report["runs"][0]["outcomes"])
    ]
    assert lengths[0] == lengths[1]
    assert len(set(lengths[0])) == 5


def test_refused_requests_and_an_absent_server_cost_no_other_figure(graph, measure, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp;input_length;output_length\n0;20;4\n50;5000;4\n")
    absent = f"127.0.0.1:{free_port()}"
    result, report = measure(
        "--prompts chat --time-unit ms", "--trace", trace, "--url", absent, graph.url, status=1
    )
    first, second = report["runs"]
    assert "Cannot connect" in first["failure"]
    assert (second["summary"]["completed"], second["summary"]["failed"]) == (1, 1)
    assert second["outcomes"][1]["due"] == 0.05
    assert "1 failed: HTTP 400" in result.stdout
    assert "Traceback" not in result.stderr


def test_the_peer_stands_beside_a_server(graph, measure, tiny_model):
    _, report = measure(
        "--peer transformers --requests 5 --concurrency 3 --output-tokens 2-20",
        *("--model", tiny_model, "--url", graph.url),
    )
    server, peer = (
        [outcome["output_tokens"] for outcome in run["outcomes"]] for run in report["runs"]
    )
    assert server == peer == [request["output_tokens"] for request in report["calls"]]
    assert len({outcome["sent"] for outcome in report["runs"][1]["outcomes"]}) == 2


def test_ctrl_c_reports_what_finished_and_stops_the_graph(tiny_model, tmp_path):
    trace, path = tmp_path / "trace.csv", tmp_path / "result.json"
    rows = "".join(f"{second},20,2\n" for second in (0, 3600))
    trace.write_text(f"timestamp,input_length,output_length\n{rows}")
    argv = ("--graph", "agg", "disagg", "--model", tiny_model, "--device", "cpu", "--json", path)
    env = {"OMP_NUM_THREADS": 1}
    with Running("baton", "bench", *argv, "--trace", trace, "--time-unit=s", env=env) as running:
        running.wait_for_output("1/2")
        family = running.family()
        assert running.stop(signal.SIGINT) == 130
    assert len(family) >= 4
    wait_until_gone(family)
    report = json.loads(path.read_text())
    assert report["interrupted"]
    assert [(run["name"], run["summary"]["completed"]) for run in report["runs"]] == [("agg", 1)]
    assert "the figures cover 1 of 2 requests" in running.output


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--turns 3", "--turns is for --workload multi-turn, not fixed"),
        ("--workload trace", "needs --trace"),
        ("--trace /no/such/file", "cannot read the trace"),
        ("--arrivals even", "needs --rate"),
        ("--peer transformers --rate 2", "needs a closed loop"),
        ("--peer transformers", "needs a model"),
        ("--dtype bfloat16", "is for --graph and --peer"),
        ("--numerics fast", "is for --graph;"),
        ("--graph agg --json /no/such/folder/x.json", "cannot write"),
        ("--graph agg --plot x.doc", "must end in"),
        ("--graph agg nope", "neither a file nor"),
        ("", "no --url or --graph was given, and no graph is running"),
    ],
)
@pytest.mark.quick
def test_a_mistake_is_named_before_anything_starts(argv, message, tmp_path):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    with pytest.raises(BatonError, match=message):
        bench.run(parser.parse_args(argv.split(), argparse.Namespace(state_dir=tmp_path)))


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/models"])
@pytest.mark.quick
def test_a_url_may_end_in_any_usual_way(end):
    assert flags.api_url(f"localhost:8000{end}") == "http://localhost:8000/v1"


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (flags.api_url, "http://me:secret@localhost"),
        (flags.api_url, "localhost:port"),
        (flags.lengths, "0"),
        (flags.positive, "nan"),
        (flags.milliseconds, "2 minutes"),
    ],
)
@pytest.mark.quick
def test_a_bad_value_is_refused(read, text):
    with pytest.raises(argparse.ArgumentTypeError):
        read(text)
