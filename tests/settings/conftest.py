import pytest

from baton.errors import BatonError
from baton.settings.resolve import resolve


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Resolve a dry run. `file` is the text of its engine file, `engine.yaml`."""
    monkeypatch.chdir(tmp_path)
    # An installed TensorRT-LLM would overrule the listing that these tests are about.
    monkeypatch.setattr("baton.settings.engine_choice._is_installed", lambda: False)

    def run(*flags, engine="trtllm", model="org/model", file=None, env=None):
        argv = ["--dry-run", "--engine", engine, "--model-path", model, *flags]
        if file is not None:
            (tmp_path / "engine.yaml").write_text(file)
            argv += ["--extra-engine-args", "engine.yaml"]
        return resolve(argv, env or {})

    return run


@pytest.fixture
def refusal(worker):
    """The message with which `worker` refuses the same arguments."""

    def run(*flags, **details):
        with pytest.raises(BatonError) as caught:
            worker(*flags, **details)
        return str(caught.value)

    return run
