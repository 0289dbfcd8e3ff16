"""Roles and images through real Dynamo, on the fake TensorRT-LLM."""

import json

import pytest

from baton.errors import BatonError
from tests.support.graphs import group, running_graph
from tests.support.media import data_url, parts
from tests.support.replies import ask
from tests.support.roles import give
from tests.support.tiny_models import TINY_SHAPE
from tests.support.tiny_vision import IMAGE_TOKEN_ID, picture, save_processor
from tests.support.trtllm import LEGACY, fake_environment


def test_a_role_changes_where_the_engine_allows_and_images_still_pass_the_encoder(tmp_path):
    (model := tmp_path / "model").mkdir()
    language = TINY_SHAPE | {"vocab_size": IMAGE_TOKEN_ID + 8}
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3"}
    config |= {"text_config": language, "vision_config": {}, "image_token_id": IMAGE_TOKEN_ID}
    (model / "config.json").write_text(json.dumps(config))
    save_processor(model)
    args = {"engine": "trtllm", "device": None, "max-seq-len": 2048}
    workers = {role: group(role, args) for role in ("encode", "prefill", "decode")}
    violations = tmp_path / "violations"
    env = fake_environment(LEGACY) | {"FAKE_TRTLLM_VIOLATIONS": violations}
    case = {"chat": parts("What?", data_url(picture(1))), "max_tokens": 8, "ignore_eos": True}
    with running_graph(tmp_path, model, workers, env=env) as graph:
        expected = ask(graph, **case)
        give(graph, "prefill-0", "decode")
        assert ask(graph, **case) == expected
        with pytest.raises(BatonError, match="disable_overlap_scheduler: true"):
            give(graph, "decode-0", "prefill")
        assert graph.metrics("encode-0").value("baton_images_total", source="encoded") == 2
    assert not violations.exists(), violations.read_text()
