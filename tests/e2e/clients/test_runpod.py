"""The worker with the real SDK's job loop, against a queue on loopback."""

import json

import psutil
import pytest
import yaml

from baton import LLM
from baton.gateways.runpod.handler import Handler
from baton.gateways.runpod.settings import RunpodSettings
from baton.runtime.addresses import free_port
from tests.support.doc_examples import example, run_example
from tests.support.graphs import LETTERS, SMOL, split
from tests.support.processes import run_module, wait_until, wait_until_gone
from tests.support.runpod_queue import MODULE, JobQueue, Worker, running_worker, sdk_environment
from tests.support.tiny_models import save_tiny_model

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "Name a river."}]
GREEDY = {"max_tokens": 5, "temperature": 0}
ENDLESS = {"prompt": PROMPT, "sampling_params": {"max_tokens": 4000, "ignore_eos": True}}

# The SDK's fitness checks run, less the one that connects to a public address. The disk that they
# see is full once a graph has started, as if the model's download had filled it.
SITECUSTOMIZE = """
import os, shutil, sys, traceback

async def no_network_check():
    pass

def disk_usage(path, real=shutil.disk_usage):
    is_full = os.path.exists(os.environ["BATON_STATE_DIR"])
    return real(path)._replace(free=0 if is_full else real(path).total)

if any("runpod" in word for word in sys.orig_argv[1:4]):
    try:
        os.environ.setdefault("RUNPOD_LOG_LEVEL", "INFO")
        from runpod.serverless.modules import rp_system_fitness as checks

        assert checks._check_network_connectivity
        checks._check_network_connectivity = no_network_check
        shutil.disk_usage = disk_usage
    except BaseException:  # Python would go on, and the SDK would connect
        traceback.print_exc()
        os._exit(99)
"""


def fitness_checks(folder, memory_gb=0):
    """The variables that turn them on."""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return {
        "PYTHONPATH": folder / "site",
        "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "false",
        "RUNPOD_MIN_MEMORY_GB": memory_gb,
    }


def text_of(choice):
    return choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""


def streamed_text(pieces):
    assert all(piece.endswith("\n\n") for piece in pieces)
    *events, last = [each.removeprefix("data: ") for each in "".join(pieces).split("\n\n")[:-1]]
    assert last == "[DONE]"
    return "".join(text_of(choice) for event in events for choice in json.loads(event)["choices"])


def running(worker):
    return worker.metrics("worker-0").busy().get("running", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_every_form_of_job_gets_the_models_text(runpod_worker, smol_llm, stream):
    chat = {"messages": MESSAGES, "stream": stream} | GREEDY
    completion = {"prompt": PROMPT, "stream": stream} | GREEDY
    plain = {"sampling_params": GREEDY, "stream": stream}
    reply, continuation = smol_llm.chat(MESSAGES, **GREEDY), smol_llm.generate(PROMPT, **GREEDY)
    forms = [
        (reply, {"openai_route": "/v1/chat/completions", "openai_input": chat | {"model": SMOL}}),
        (reply, {"openai_input": chat}),
        (reply, {"messages": MESSAGES, "prompt": PROMPT} | plain),
        (reply, {"prompt": MESSAGES[0]["content"], "apply_chat_template": True} | plain),
        (continuation, {"openai_route": "/v1/completions", "openai_input": completion}),
        (continuation, {"route": "/v1/completions", "body": completion}),
        (continuation, {"prompt": PROMPT, "max_batch_size": 50} | plain),
    ]
    for expected, job in [(text, runpod_worker.queue.submit(form)) for text, form in forms]:
        assert job.wait().output == job.streamed
        if stream:
            assert streamed_text(job.output) == expected, job.input
        else:
            (whole,) = job.output
            assert text_of(whole["choices"][0]) == expected, job.input
            assert whole["usage"]["completion_tokens"] == 5
    assert continuation not in runpod_worker.output  # the SDK's own default would log it


def test_the_pages_jobs_are_answered(runpod_worker):
    inputs = map(json.loads, example("reference/clusters.md", "RunPod", "json").splitlines())
    *jobs, models = [runpod_worker.queue.submit(each["input"]) for each in inputs]
    assert all("choices" in str(job.wait().output) for job in jobs)
    assert [each["id"] for each in models.wait().output[0]["data"]] == [SMOL]


def test_a_bad_job_fails_with_its_cause_and_the_worker_lives_on(runpod_worker):
    cases = [
        ({"promt": "Hi"}, 400, "did you mean 'prompt'"),
        ("Hi", 400, "Expected `object`"),
        ({"prompt": "Hi", "sampling_params": {"temperature": -1}}, 400, "emperature"),
        ({"prompt": "Hi", "sampling_params": {"colour": 1}, "stream": True}, 400, "colour"),
        ({"prompt": "Hi", "sampling_params": {"max_tokens": 5000}}, 400, "4096"),
        ({"prompt": "\ud800"}, 400, ""),
        ({"openai_input": {"model": "other", "messages": MESSAGES}}, 404, "not found"),
        ({"route": "/v1/nothing"}, 404, ""),
        ({"route": "/v1/../metrics"}, 404, "under /v1/"),
    ]
    jobs = [runpod_worker.queue.submit(job_input) for job_input, _, _ in cases]
    for job, (_, code, words) in zip(jobs, cases, strict=True):
        assert job.wait().error["code"] == code and words in job.error["message"], job
    assert runpod_worker.queue.run({"route": "/health"}).output[0]["status"] == "healthy"


def test_a_job_cannot_pick_its_worker(runpod_worker):
    body = {"prompt": PROMPT, "max_tokens": 1, "nvext": {"backend_instance_id": 1}}
    assert runpod_worker.queue.run({"route": "/v1/completions", "body": body}).output[0]["choices"]


def test_jobs_run_side_by_side_and_each_cancel_stops_its_own_request(runpod_worker):
    queue = runpod_worker.queue
    whole, streaming = queue.submit(ENDLESS), queue.submit(ENDLESS | {"stream": True})
    between_yields = queue.submit(ENDLESS | {"stream": True}, flowing=False)
    wait_until(lambda: running(runpod_worker) == 3 and between_yields.streamed, "three requests")
    for left, job in [(2, between_yields), (1, whole), (0, streaming)]:
        queue.cancel(job)
        wait_until(lambda left=left: running(runpod_worker) == left, f"{left} requests", 10)
    between_yields.flowing.set()
    assert len(streaming.streamed) > 1
    assert queue.run({"prompt": PROMPT, "sampling_params": GREEDY}).output
    assert runpod_worker.output.count("Baton is ready") == 1
    assert "Traceback" not in runpod_worker.output


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [{"prompt": "Hello"}, {"messages": MESSAGES}])
async def test_plain_jobs_can_have_the_older_shape(tiny_graph, form, stream):
    handler = Handler(tiny_graph.url, tiny_graph.model, RunpodSettings(plain_reply="tokens"), str)
    job_input = form | {"sampling_params": {"temperature": 0} | LETTERS, "stream": stream}
    outputs = await handler.whole({"input": job_input})
    ask = tiny_graph.complete if "prompt" in form else tiny_graph.chat
    expected = ask(form.get("prompt", MESSAGES[0]["content"]), max_tokens=100, extra_body=LETTERS)
    text = "".join(piece for each in outputs for piece in each["choices"][0]["tokens"])
    assert text == text_of(expected.choices[0].model_dump())
    assert outputs[-1]["usage"] == {"input": expected.usage.prompt_tokens, "output": 100}
    assert (len(outputs) > 1) == stream


async def test_a_job_waits_no_longer_than_it_may():
    url = f"http://127.0.0.1:{free_port()}"
    handler = Handler(url, "model", RunpodSettings(wait_seconds=0.1), str)
    assert (await handler.whole({"input": {"prompt": "Hi"}}))["error"]["code"] == 503


def test_the_pages_local_test_runs_a_job(tmp_path, tiny_model):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with sdk_environment(tmp_path) as env:
        command = example("guides/deploy.md", "Run on RunPod", "sh")
        printed = run_example(command, "sh", {SMOL: tiny_model}, env | {"TMPDIR": scratch})
    assert "'object': 'text_completion'" in printed
    assert not list(scratch.glob("*/members"))


def test_a_missing_sdk_is_named_with_its_extra(tmp_path):
    (tmp_path / "runpod.py").write_text("import a_module_that_is_not_installed")
    with sdk_environment(tmp_path) as env:
        result = run_module(MODULE, env=env | {"PYTHONPATH": tmp_path})
    assert result.returncode == 1
    assert result.stderr.startswith("error: ") and "baton-llm[runpod]" in result.stderr


def test_no_model_is_an_error(tmp_path):
    with sdk_environment(tmp_path) as env:
        result = run_module(MODULE, "--rp_serve_api", env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: set TRTLLM_MODEL")


def test_an_unfit_machine_is_given_up_before_the_graph_starts(tmp_path, tiny_model):
    env = {"TRTLLM_MODEL": tiny_model} | fitness_checks(tmp_path, memory_gb=10**9)
    with JobQueue() as queue, Worker(tmp_path, queue, env) as worker:
        assert worker.wait(120) == 1
    assert "Insufficient memory" in worker.output
    assert "Starting the graph" not in worker.output
    assert "error: this machine failed RunPod's fitness checks" in worker.output


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer adds a start token, and it has sampling defaults of its own."""
    folder = tmp_path_factory.mktemp("opinionated")
    save_tiny_model(folder, start_token=True)
    defaults = {"do_sample": False, "repetition_penalty": 1.5, "eos_token_id": [2, 70, 71]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return str(folder)


@pytest.fixture(scope="module")
def split_worker(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("split-runpod")
    graph = {"model": "overruled", "workers": split(restart="never")}
    (folder / "graph.yaml").write_text(yaml.safe_dump(graph))
    env = {"BATON_GRAPH": folder / "graph.yaml", "TRTLLM_MODEL": model}
    with running_worker(folder, env | fitness_checks(folder)) as split_worker:
        yield split_worker


def test_the_fitness_checks_run_once_before_the_model_fills_the_disk(split_worker):
    before, _, after = split_worker.output.partition("Starting the graph")
    assert "Disk space check passed" in before and "Baton is ready" in after
    assert "fitness" not in after.lower()


def test_a_job_is_split_and_python_reads_the_models_files_alike(split_worker, model):
    options = {"max_tokens": 40} | LETTERS
    with LLM(model, device="cpu") as llm:
        expected = [llm.generate("Hello", **options), llm.chat(MESSAGES, **options)]
    forms = ({"prompt": "Hello"}, {"messages": MESSAGES})
    jobs = [split_worker.queue.run(form | {"sampling_params": options}) for form in forms]
    choices = [job.output[0]["choices"][0] for job in jobs]
    assert [text_of(choice) for choice in choices] == expected and all(expected)
    assert jobs[0].output[0]["usage"]["prompt_tokens"] == 1 + len("Hello")
    assert "stop" in [choice["finish_reason"] for choice in choices]
    assert split_worker.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok") >= 2


def test_a_job_waits_while_the_frontend_restarts(split_worker):
    psutil.Process(split_worker.members()["frontend"].pid).kill()
    assert split_worker.queue.run({"prompt": "Hello", "sampling_params": GREEDY}).output


def test_the_worker_ends_with_its_graph(split_worker):
    """Last. The SDK is held in a long poll, as it is on the platform."""
    split_worker.queue.poll_seconds = 80
    family = split_worker.family()
    psutil.Process(split_worker.members()["decode-0"].pid).kill()
    job = split_worker.queue.run({"prompt": "Hello", "sampling_params": GREEDY})
    assert job.error["code"] >= 500
    assert split_worker.wait(30) == 1
    assert "error: the graph cannot serve without decode-0" in split_worker.output
    wait_until_gone(family)
