"""What `baton check` and `baton up` find in a model before its weights load."""

import json
from pathlib import Path

import pytest

from baton.errors import BatonError
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.model_check import check_models, download_models
from baton.graph.plan.validation import validate_graph
from baton.graph.spec.loader import parse_graph
from baton.runtime.addresses import free_port
from baton.runtime.hub import model_folder
from baton.runtime.model_formats import lists_tokenizer
from tests.support.folders import copy_model
from tests.support.hub import serving_hub
from tests.support.processes import run_module
from tests.support.tiny_models import edit_config, edit_json
from tests.support.tiny_vision import save_tiny_vision_model

ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"."}
GGUF = {"model.Q4_K_M.gguf": b"GGUF"}
CONFIG = {"config.json": b'{"model_type": "llama"}'}
OTHER_FORMATS = [
    (ADAPTER, "is an adapter.*merge_and_unload"),
    (GGUF, "GGUF"),
    (GGUF | CONFIG, "GGUF"),
]
NAMES = ["adapter", "gguf", "gguf-and-config"]


@pytest.fixture
def hub(tmp_path, tiny_model):
    """Its `run` runs a command on the graph of that model, with an empty cache at first."""
    files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    with serving_hub(files, tmp_path / "cache") as server:
        server.run = lambda module, *words: run_module(module, *words, env=server.env)
        yield server


def plan_for(model, engine="builtin", gpus=(), **args):
    workers = {"w": {"role": "aggregated", "args": {"engine": engine} | args}}
    graph = parse_graph(json.dumps({"model": str(model), "workers": workers}), Path("g.yaml"), {})
    return validate_graph(graph, Hardware(1, gpus), {})


def check(model, is_here=False, **options):
    return check_models(plan_for(model, **options), online=False, for_this_machine=is_here)


@pytest.mark.parametrize(("files", "words"), OTHER_FORMATS, ids=NAMES)
def test_a_folder_of_another_format_is_refused_by_a_check_and_by_a_start(tmp_path, files, words):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BatonError, match=words):
        check(tmp_path)
    with pytest.raises(BatonError, match=words):
        download_models(plan_for(tmp_path).workers)


@pytest.mark.parametrize(("files", "words"), OTHER_FORMATS[:2], ids=NAMES[:2])
def test_so_is_one_on_the_hub(hub, files, words):
    hub.files = files
    done = hub.run("baton", "check", "agg", "--model", "maker/model", "--online")
    assert done.returncode == 1 and words.partition(".*")[0] in done.stderr
    assert not hub.fetched


@pytest.mark.parametrize(("name", "words"), [("m.gguf", "GGUF"), ("model.safetensors", "a file")])
def test_a_file_in_place_of_a_folder_is_refused(tmp_path, name, words):
    (tmp_path / name).touch()
    with pytest.raises(BatonError, match=words):
        model_folder(str(tmp_path / name))


def test_a_folder_gets_the_warnings_and_the_refusals_of_a_start(tiny_model, tmp_path):
    folder = copy_model(tiny_model, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (note,) = check(folder)
    assert note.startswith("Chat requests will be refused")
    (folder / "model.safetensors").unlink()
    with pytest.raises(BatonError, match=r"neither model\.safetensors nor"):
        check(folder, is_here=True)
    assert check(folder) == [note], "another machine may have the weights"


@pytest.mark.slow
def test_images_need_a_tower(tiny_model):
    with pytest.raises(BatonError, match="has no vision tower"):
        check(tiny_model, modality="multimodal")


@pytest.mark.slow
def test_an_option_that_the_image_processor_lacks_is_refused(tmp_path):
    save_tiny_vision_model(tmp_path)
    with pytest.raises(BatonError, match="has no option 'do_spliting'"):
        check(tmp_path, modality="multimodal", **{"mm-processor-kwargs": {"do_spliting": False}})


def test_an_interrupted_download_has_no_tokenizer():
    assert not lists_tokenizer(["config.json", "tokenizer_config.json", "merges.txt"])


def test_only_a_group_that_would_use_the_builtin_engine_asks_it(tiny_model, tmp_path):
    folder = copy_model(tiny_model, tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": "awq"})
    assert check(folder, engine="trtllm", gpus=("0",)) == []
    (note,) = check(folder, engine="auto", gpus=("0",))
    assert note.startswith("Skipped: whether the engine runs")


def test_a_folder_on_another_machine_is_skipped():
    assert check("/no/such") == ["Skipped: the model /no/such, which is not on this machine"]


def test_a_model_on_the_hub_is_skipped_until_it_is_asked_for_or_cached(hub):
    hub.files["config.json"] = b'{"model_type": "llama", "quantization_config": {"bits": 4}}'
    command = ("baton", "check", "agg", "--model=maker/model", "--gpus=0")
    skipped = hub.run(*command)
    assert skipped.returncode == 0 and "Skipped: the model maker/model" in skipped.stderr
    assert not hub.asked
    online = hub.run(*command, "--online")
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched
    hub.asked = False
    for done in (online, hub.run(*command)):
        assert not hub.asked
        assert done.returncode == 1
        assert "cannot run maker/model: its weights are quantized" in done.stderr


def test_a_start_refuses_a_model_before_it_downloads_the_weights(hub, tmp_path):
    hub.files["config.json"] = b'{"model_type": "llama", "quantization_config": {"bits": 4}}'
    flags = ("--port", free_port(), "--state-dir", tmp_path / "state", "--model=maker/model")
    done = hub.run("baton", "up", "agg", "--set=workers.worker.args.device=cpu", *flags)
    assert done.returncode == 1 and "its weights are quantized" in done.stderr
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_bin_weights_are_downloaded_only_for_want_of_safetensors(hub, has_safetensors):
    hub.files |= {"pytorch_model.bin": b".", "training_args.bin": b"."}
    if not has_safetensors:
        del hub.files["model.safetensors"]
    assert hub.run("baton.doctor.trtllm.download", "maker/model").returncode == 0
    weights = {name for name in hub.fetched if not name.endswith(".json")}
    assert weights == {"model.safetensors" if has_safetensors else "pytorch_model.bin"}


@pytest.mark.slow
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(tiny_model):
    assert check(tiny_model, **{"tensor-parallel-size": 2}) == []
    with pytest.raises(BatonError, match=r"size is 7, which does not fit .* do are 1, 2"):
        check(tiny_model, **{"tensor-parallel-size": 7})
    by_file = {"tensor_parallel_size": 2, "moe_tensor_parallel_size": 1}
    with pytest.raises(BatonError, match="--expert-parallel-size is 2, but it has no experts"):
        check(tiny_model, **{"override-engine-args": by_file})


@pytest.mark.slow
def test_such_a_size_is_refused_before_the_weights_are_downloaded(hub):
    size = "--set=workers.worker.args.tensor-parallel-size=7"
    words = ("--set=workers.worker.gpus=0", size, "--port", free_port())
    done = hub.run("baton", "up", "agg", "--model", "maker/model", *words)
    assert done.returncode == 1 and "is 7, which does not fit" in done.stderr
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched
