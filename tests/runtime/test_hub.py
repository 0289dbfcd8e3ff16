import json
import re

import pytest

from baton.errors import BatonError
from baton.runtime.hub import model_folder

COMMIT = "a" * 40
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
