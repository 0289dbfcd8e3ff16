"""The guides' examples for the guarded gateway, as they are written there."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import yaml
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from baton.runtime.addresses import free_port
from tests.support.doc_examples import example, run_example
from tests.support.gateways import KEY, GatewayClient, Reply
from tests.support.graphs import group, running_graph
from tests.support.programs import program
from tests.support.slow_tokens import SLOW


@pytest.fixture
def run(gateway):
    program("curl", "curl")

    def run(heading, language="sh", page="guides/clients.md"):
        code = example(page, heading, language)
        env = {"BATON_API_KEY": gateway.key, "no_proxy": "127.0.0.1"}
        return run_example(code, language, {":8080": f":{gateway.port}"}, env)

    return run


def test_openai(run):
    printed = run("Open a port to clients", page="guides/deploy.md")
    assert json.loads(printed)["choices"][0]["text"] == " Paris."


def test_triton(run):
    shown = example("guides/clients.md", "Generate", "json")
    assert json.loads(run("Generate")) == json.loads(shown)


def test_triton_streaming(run):
    events = Reply(200, None, run("Stream").encode()).events()
    assert "".join(event["text_output"] for event in events) == " Paris."


def test_kserve(run):
    assert run("KServe", "python") == " Paris\n Tokyo\n"


def with_start_token(model, folder):
    """A copy whose tokenizer puts a token before every text, as Llama's does."""
    path = str(Path(shutil.copytree(model, folder), "tokenizer.json"))
    tokenizer = Tokenizer.from_file(path)
    start = tokenizer.id_to_token(1)
    tokenizer.post_processor = TemplateProcessing(f"{start} $A", special_tokens=[(start, 1)])
    tokenizer.save(path)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": True}))
    return folder


def test_the_graph(tmp_path, tiny_model):
    written = yaml.safe_load(example("guides/deploy.md", "Open a port to clients", "yaml"))
    gateway = GatewayClient(free_port())
    top = {"gateway": written["gateway"] | {"port": gateway.port, "api-key": KEY}}
    workers = {name: group(args=SLOW, **keys) for name, keys in written["workers"].items()}
    model = with_start_token(tiny_model, tmp_path / "model")
    with running_graph(tmp_path, model, workers, top=top) as graph:
        assert (graph.members()["gateway"].role, gateway.get("/health").status) == ("gateway", 200)
        assert gateway.get("/v1/models", {"Authorization": None}).status == 401
        assert not any(KEY in word for each in graph.family() for word in each.cmdline())
        sockets = graph.process_of("frontend").net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        def first_letter(prompt, **inputs):
            body = {"text_input": prompt, "max_tokens": 1, "exclude_input_in_output": True}
            reply = gateway.post(f"/v2/models/{model}/generate", body | inputs)
            return reply.json()["text_output"]

        prompt, letter = next((p, t) for p in "abcdefghij" if "!" <= (t := first_letter(p)) <= "~")
        assert first_letter(prompt, bad_words=letter) != letter

        body = {"text_input": "Hi", "max_tokens": 40, "end_id": -1, "stream": True}
        body["return_finish_reason"] = True
        with gateway.sent("POST", "/v2/models/ensemble/generate_stream", body) as connection:
            response = connection.getresponse()
            graph.process.send_signal(signal.SIGTERM)
            assert Reply(200, None, response.read()).events()[-1]["finish_reason"] == "length"
        assert graph.wait() == 0
        assert KEY not in graph.output
