import json
import re
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton.errors import BatonError
from baton.runtime.hub import model_folder
from tests.support.processes import environment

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


class LaggingMirror(BaseHTTPRequestHandler):
    """Its files are those of COMMIT, but it lists `main` at an older commit that it has lost."""

    FILES = ("config.json", "tokenizer.json")

    def do_GET(self):
        path, status, body = self.path.partition("?")[0], 200, {}
        if "/tree/" in path:
            status = 200 if COMMIT in path else 404
            body = [{"type": "file", "path": name, "size": 2, "oid": name} for name in self.FILES]
        elif path.startswith("/api/"):
            files = [{"rfilename": name} for name in self.FILES]
            sha = COMMIT if COMMIT in path else "b" * 40
            body = {"id": "maker/model", "sha": sha, "siblings": files}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", sha1(path.rpartition("/")[2].encode()).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET


def test_a_download_takes_the_commit_of_the_files_and_is_found_again(tmp_path):
    code = "from baton.runtime.hub import *; print(model_folder('maker/model', weights=False))"
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": tmp_path}
        try:
            printed = subprocess.check_output(
                [sys.executable, "-c", code],
                env=environment(env | {"HF_HUB_OFFLINE": 0}),
                text=True,
            )
        finally:
            mirror.shutdown()
    folder = model_folder("maker/model", weights=False)
    assert printed.strip() == str(folder) and folder.name == COMMIT
    assert sorted(file.name for file in folder.iterdir()) == list(LaggingMirror.FILES)
