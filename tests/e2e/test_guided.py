"""A plain and a guided request, split. `.ci/trtllm-pins` runs them on TensorRT-LLM's pins too."""

import json

import jsonschema
import pytest

from tests.support.replies import ask

pytestmark = pytest.mark.quick

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}


def test_a_plain_and_a_guided_answer_each_follow_a_handoff(split_graph):
    def handoffs():
        return split_graph.metrics("decode-0").value("baton_kv_transfers_total", outcome="ok")

    before, question = handoffs(), "What is the capital of France?"
    assert "Paris" in ask(split_graph, chat=question, max_tokens=16).text
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    guided = ask(split_graph, chat=question, max_tokens=48, response_format=response_format)
    jsonschema.validate(json.loads(guided.text), CITY)
    assert handoffs() == before + 2
