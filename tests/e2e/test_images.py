"""Bad images and dying workers, with a tiny vision model. Each test leaves the graph whole."""

import contextlib
import random

import openai
import PIL.Image
import pytest

from tests.support.graphs import LETTERS, Metrics, group, running_graph, split
from tests.support.media import data_url, file_of, file_server, parts, plain
from tests.support.processes import run_module, wait_until
from tests.support.replies import ask
from tests.support.roles import give
from tests.support.slow_tokens import SLOW
from tests.support.tiny_vision import picture, save_tiny_vision_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def graph(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("images")
    args = SLOW | {
        "allow-private-media-urls": True,
        "allowed-local-media-path": str(folder),
        "max-file-size-mb": 40,
    }
    workers = {"encode": group("encode")} | split(args)
    model = save_tiny_vision_model(home / "model")
    with running_graph(home, model, workers, top={"heartbeat-seconds": 60}) as running:
        yield running


@pytest.fixture
def server():
    with file_server() as running:
        yield running


def about(graph, *urls, max_tokens=8, **fields):
    return ask(graph, chat=parts("What?", *urls), max_tokens=max_tokens, **LETTERS, **fields)


def encoded(graph, name):
    return graph.metrics(name).value("baton_images_total", source="encoded")


def wait_for_replacement(graph, name, process):
    def is_replaced():
        member = graph.members()[name]
        return member.pid != process.pid and member.state == "ready"

    wait_until(is_replaced, f"a new {name}", seconds=120)


def padded(data, megabytes):
    """The same picture in a large file."""
    return data + bytes(megabytes * 2**20)


def test_every_kind_of_url_gives_one_answer_and_only_prefill_fetches(graph, server, folder):
    before = encoded(graph, "prefill-0")
    server.pages["/a"] = data = picture(1)
    (folder / "a.png").write_bytes(data)
    urls = (f"{server.url}/a", (folder / "a.png").as_uri(), data_url(padded(data, 26)))
    expected = about(graph, data_url(data))
    assert [about(graph, url) for url in urls] == [expected] * 3
    assert server.asked == ["/a"]
    assert about(graph, data_url(picture(2))).text != expected.text
    assert encoded(graph, "prefill-0") == before


def test_odd_formats_and_shapes_are_answered(graph):
    noise = PIL.Image.frombytes("CMYK", (30, 20), random.Random(0).randbytes(2400))
    files = [file_of(noise, "JPEG"), file_of(noise.convert("L"), "GIF")]
    files += [file_of(noise.convert("RGBA"), "WEBP"), plain("red", (1, 1)), plain("red", (900, 1))]
    assert about(graph, *map(data_url, files), max_tokens=2).completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
def test_each_refusal_is_a_400_that_names_its_cause(graph, server, folder, stream):
    good = data_url(picture(1))
    server.pages["/large"] = lambda handler: handler.begin(200, {"Content-Length": 2**30})
    audio = {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}}
    cases = {
        "image 2 .*not a PNG": parts("?", good, data_url(b"text")),
        "damaged": parts("?", data_url(picture(1)[:-40])),
        "HTTP status 404": parts("?", f"{server.url}/gone"),
        "larger than 40 MiB": parts("?", f"{server.url}/large"),
        "outside the folder": parts("?", f"{folder.as_uri()}/../a.png"),
        "has 9 images": parts("?", *[good] * 9),
        "placeholder": parts("<image>", good),
        "the images add": parts("x" * 2000, good),
        "audio_url": [audio, *parts("?")],
    }
    for cause, content in cases.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            graph.chat(content, max_tokens=2, stream=stream)
    with pytest.raises(openai.BadRequestError, match="mm_processor_kwargs"):
        about(graph, good, stream=stream, mm_processor_kwargs={"do_image_splitting": False})
    graph.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_graph_refuses_images_and_private_addresses(tiny_graph, server, stream):
    with pytest.raises(openai.BadRequestError, match="text only"):
        tiny_graph.chat(parts("?", data_url(picture(1))), max_tokens=2, stream=stream)
    with pytest.raises(openai.BadRequestError):  # from Dynamo's frontend, which gives no cause
        tiny_graph.chat(parts("?", f"{server.url}/a"), max_tokens=2, stream=stream)
    assert server.asked == server.probed == []


def test_decode_recomputes_when_a_large_file_has_changed_since_prefill(graph, server):
    def first_page(handler):
        server.pages["/a"] = picture(4)
        handler.begin()
        handler.wfile.write(padded(picture(3), 9))

    def recomputed():
        return graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="recomputed")

    server.pages["/a"], before = first_page, recomputed()
    reply = about(graph, f"{server.url}/a")
    assert recomputed() == before + 1
    assert reply == about(graph, data_url(picture(4))) != about(graph, data_url(picture(3)))
    graph.wait_until_idle()


def test_an_encoder_keeps_its_role(graph):
    result = run_module("baton", "role", "encode-0", "decode", "--state-dir", graph.state_dir)
    assert result.returncode == 1 and "language model" in result.stderr


@contextlib.contextmanager
def frozen(graph, encoder):
    encoder.suspend()
    yield
    encoder.kill()


@contextlib.contextmanager
def dead(graph, encoder):
    """The supervisor is held meanwhile, or it would unlist the encoder before anyone calls it."""
    supervisor = graph.family()[0]
    supervisor.suspend()
    try:
        encoder.kill()
        yield
    finally:
        supervisor.resume()


@pytest.mark.parametrize("fault", [frozen, dead])
def test_prefill_encodes_by_itself_while_the_encoder_is_frozen_or_dead(graph, fault):
    prefill_url, encoder = graph.members()["prefill-0"].metrics_url, graph.members()["encode-0"]
    expected, before = about(graph, data_url(picture(5))), Metrics(prefill_url)
    process = graph.process_of("encode-0")
    with fault(graph, process):
        assert about(graph, data_url(picture(5) + fault.__name__.encode())) == expected
        after = Metrics(prefill_url)
    for name, labels in (("images", {"source": "encoded"}), ("image_fallbacks", {})):
        series = f"baton_{name}_total"
        assert after.value(series, **labels) == before.value(series, **labels) + 1
    failure = f"the encode worker {encoder.worker_id} failed: "
    graph.wait_for_output(failure, seconds=20)
    assert (failure + "it did not answer in time" in graph.output) == (fault is frozen)
    wait_for_replacement(graph, "encode-0", process)
    wait_until(
        lambda: (
            about(graph, data_url(picture(5) + random.randbytes(8))) and encoded(graph, "encode-0")
        ),
        "the new encoder to be used",
    )


def test_an_answer_migrates_unless_its_image_has_changed(graph, server):
    server.pages = {"/same": picture(6), "/changing": picture(7)}
    expected = about(graph, f"{server.url}/same", max_tokens=50)
    options = {"max_tokens": 1000, "stream": True, "extra_body": LETTERS}
    doomed = graph.chat(parts("What?", f"{server.url}/changing"), **options)
    next(doomed)
    server.pages["/changing"] = picture(8)
    victim = graph.process_of("decode-0")

    def strike():
        if graph.members()["prefill-0"].role == "prefill":
            give(graph, "prefill-0", "decode")
            victim.kill()

    assert (
        about(graph, f"{server.url}/same", max_tokens=50, stream=True, on_chunk=strike) == expected
    )
    with pytest.raises(openai.APIError, match="other content"):
        list(doomed)
    assert graph.metrics("prefill-0").value("baton_inter_token_latency_seconds_count") > 0
    wait_until(lambda: not graph.metrics("prefill-0").busy(), "an idle worker")
    wait_for_replacement(graph, "decode-0", victim)
    give(graph, "prefill-0", "prefill")
    wait_until(graph.splits_again, "a split request")
