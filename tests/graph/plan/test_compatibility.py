import json

import pytest

from baton.errors import BatonError
from baton.graph.plan import compatibility
from baton.graph.plan.hardware import Hardware
from baton.graph.plan.launch_plan import make_plan
from baton.graph.spec.loader import read_graph
from baton.settings import engine_choice


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a decode worker against one more, whose `args` the test gives."""

    def snapshot(model, revision, weights):
        folder = tmp_path / {None: "abc", "main": "abc"}.get(revision, "def")
        folder.mkdir(exist_ok=True)
        config = {"torch_dtype": "bfloat16", "max_position_embeddings": 99}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    monkeypatch.setattr(compatibility, "model_folder", snapshot)
    monkeypatch.setattr(engine_choice, "probe", lambda _: engine_choice.Installation(version="1"))
    (tmp_path / "other.yaml").write_text("model: another")
    (tmp_path / "chat.jinja").touch()

    def run(args, role="prefill", gpus=""):
        builtin = {"engine": "builtin", "served-model-name": "m"}
        workers = {
            "a": {"role": "decode", "args": builtin},
            "b": {"role": role, "args": builtin | args},
        }
        (tmp_path / "g.yaml").write_text(json.dumps({"model": "m", "workers": workers}))
        plan = make_plan(read_graph(tmp_path / "g.yaml"), Hardware(2, tuple(gpus)), {})
        return compatibility.check_compatible(plan)

    return run


@pytest.mark.parametrize(
    ("args", "role", "words"),
    [
        ({"extra-engine-args": "other.yaml"}, "prefill", "model is m for the first and another"),
        ({"revision": "v2"}, "prefill", "revision is abc for the first and def"),
        ({"dtype": "bfloat16"}, "prefill", "dtype is float32 for the first and bfloat16"),
        ({"quantization": "fp8"}, "prefill", "quantization is none for the first and fp8"),
        ({"kv-cache-dtype": "fp8"}, "prefill", "kv-cache-dtype is auto for the first and fp8"),
        ({"kv-block-size": 16}, "prefill", "kv-block-size is 32 for the first and 16"),
        ({"engine": "trtllm"}, "prefill", "engine is builtin for the first and trtllm"),
        ({"load-format": "dummy"}, "prefill", "load-format is auto for the first and dummy"),
        ({"logits-processor": "a:b"}, "prefill", "logits-processor is"),
        ({"max-seq-len": 50}, "decode", "max-seq-len is 99 for the first and 50"),
        ({"custom-jinja-template": "chat.jinja"}, "decode", "custom-jinja-template is None"),
        ({}, "aggregated", "role is decode for the first and aggregated"),
    ],
)
def test_a_mismatch_names_the_workers_the_field_and_both_values(check, args, role, words):
    with pytest.raises(BatonError, match=f"a-0 and b-0 .*: {words}"):
        check(args, role)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ({"revision": "main", "dtype": "float32", "max-seq-len": 50, "num-kv-blocks": 7}, {}),
        ({"dtype": "bfloat16"}, {"gpus": "0"}),
        ({"max-seq-len": 99}, {"role": "decode"}),
        ({"served-model-name": "other", "kv-block-size": 16}, {"role": "decode"}),
    ],
)
def test_what_means_the_same_or_may_differ_passes(check, args, options):
    assert check(args, **options) is None


def test_auto_means_another_type_on_a_cpu_than_on_a_gpu(check):
    with pytest.raises(BatonError, match="dtype is bfloat16 for the first and float32"):
        check({"device": "cpu"}, gpus="0")
