import json
import re
import subprocess
import sys

import pytest

from baton.errors import BatonError
from baton.runtime.hub import model_folder
from tests.support.hub import COMMIT, serving_hub
from tests.support.processes import environment

SHARDS = ["model-1.safetensors", "model-2.safetensors"]


@pytest.fixture
def snapshot(tmp_path):
    """A Hugging Face cache that holds `maker/model`, less one of its two shards."""
    repository = tmp_path / "models--maker--model"
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json", SHARDS[0]):
        (folder / name).write_text("{}")
    index = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_cached_model_needs_no_network(snapshot):
    (snapshot / SHARDS[1]).touch()
    assert model_folder("maker/model") == snapshot


def test_half_a_download_serves_the_tokenizer_but_not_the_weights(snapshot):
    assert model_folder("maker/model", weights=False) == snapshot
    with pytest.raises(BatonError, match=r"'maker/model'.*cannot be fetched"):
        model_folder("maker/model")


@pytest.mark.parametrize("name", ["/no/such/folder", "./nothing", "~nobody-at-all/x", "a b/c/d"])
def test_a_name_that_is_nothing_is_refused(name):
    with pytest.raises(BatonError, match=re.escape(name)):
        model_folder(name)


def test_a_download_takes_the_commit_of_the_files_and_is_found_again(tmp_path):
    code = "from baton.runtime.hub import *; print(model_folder('maker/model', weights=False))"
    files = {"config.json": b"{}", "tokenizer.json": b"{}"}
    with serving_hub(files, tmp_path, listed_commit="b" * 40) as mirror:
        env = environment(mirror.env)
        printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    folder = model_folder("maker/model", weights=False)
    assert printed.strip() == str(folder) and folder.name == COMMIT
    assert sorted(file.name for file in folder.iterdir()) == list(files)
