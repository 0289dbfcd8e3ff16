"""What a guide allows. `.ci/trtllm-pins` runs these on the oldest llguidance too."""

import json
import random
from importlib.metadata import version

import jsonschema
import numpy as np
import pydantic
import pytest
from tokenizers import Tokenizer

from baton.bench.shapes import save_byte_tokenizer
from baton.contract import Guide
from baton.engines.builtin.guides.grammar import GrammarCompiler, GuideError
from tests.support.pydantic_types import TYPES
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE

IS_OLD = version("llguidance").startswith("0.")
A, B = 67, 68  # the letters a and b
SCHEMAS = [
    {"type": "array", "items": {"enum": ["cat", 1, None, {"a": [1, 2]}]}, "maxItems": 3},
    {
        "type": "object",
        "properties": {"a": {"type": "boolean"}, "b": {"type": "integer", "const": 7}},
        "required": ["b"],
        "additionalProperties": False,
    },
]


@pytest.fixture
def compile_guide(tmp_path):
    save_byte_tokenizer(tmp_path)

    def run(kind, source, ends=EOS_TOKEN_ID):
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        return GrammarCompiler(tmp_path, tmp_path, VOCAB_SIZE).compile(Guide(kind, source))

    return run


def allowed(grammar, output):
    return set(np.flatnonzero(grammar.allowed_after(output)).tolist())


@pytest.mark.parametrize("ends", [2, [2], [2, 0], [1, 0, 2]], ids=str)
def test_every_end_token_is_allowed_just_where_the_guide_may_end(compile_guide, ends):
    grammar = compile_guide("regex", "ab?", ends).copy()
    ends = set(np.atleast_1d(ends).tolist())
    steps = [allowed(grammar, [A, B][:length]) for length in range(3)]
    assert steps == [{A}, {B} | ends, ends]


@pytest.mark.parametrize("end", [2, 0])
def test_only_end_tokens_follow_an_end_token_that_was_ignored(compile_guide, end):
    grammar = compile_guide("regex", "a+", [2, 0])
    assert allowed(grammar, [A, end]) == allowed(grammar, [A, end, 0, 2]) == {0, 2}


def test_an_end_token_that_is_also_text_can_be_written_inside_the_guide(compile_guide):
    grammar = compile_guide("regex", "ba", [2, B])
    assert [allowed(grammar, [B, A][:length]) for length in range(3)] == [{B}, {A}, {2, B}]


@pytest.mark.parametrize("ends", [VOCAB_SIZE, [2, VOCAB_SIZE], -1], ids=str)
def test_an_end_token_outside_the_vocabulary_is_left_out(compile_guide, ends):
    assert allowed(compile_guide("regex", "a", ends), [A]) == {2}


@pytest.mark.parametrize("schema", SCHEMAS, ids=["array", "object"])
def test_any_path_through_a_schema_is_valid_json_on_one_line(compile_guide, tmp_path, schema):
    start = compile_guide("json", json.dumps(schema))
    tokenizer, choose = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), random.Random(0)
    for _ in range(30):
        grammar, output = start.copy(), []
        while EOS_TOKEN_ID not in output:
            output.append(choose.choice(sorted(allowed(grammar, output))))
        text = tokenizer.decode(output[:-1])
        jsonschema.validate(json.loads(text), schema)
        assert text == json.dumps(json.loads(text))


def random_answers(start, tokenizer, count):
    """They close their strings and lists ever more readily."""
    closing = {EOS_TOKEN_ID, *(tokenizer.encode(each).ids[-1] for each in '"]},')}
    for choose in map(random.Random, range(count)):
        grammar, output = start.copy(), []
        while EOS_TOKEN_ID not in output:
            tokens = allowed(grammar, output)
            if tokens & closing and choose.random() < 0.2 + len(output) / 200:
                tokens &= closing
            output.append(choose.choice(sorted(tokens)))
        yield tokenizer.decode(output[:-1])


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_accepts_any_path_through_its_own_schema(compile_guide, tmp_path, name):
    if name == "url" and IS_OLD:
        pytest.skip("this llguidance lacks the format uri")
    model = pydantic.create_model("Answer", value=(TYPES[name], ...))
    start = compile_guide("json", json.dumps(model.model_json_schema()))
    for text in random_answers(start, Tokenizer.from_file(str(tmp_path / "tokenizer.json")), 25):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("name", "mode", "value"),
    [
        ("money", "validation", "999.99"),
        pytest.param(
            "money", "validation", "-0.01", marks=pytest.mark.xfail(IS_OLD, reason="multipleOf")
        ),
        ("money", "serialization", '"999.99"'),
        ("few digits", "validation", "1.25"),
        ("decimal", "validation", "0.000125"),
        ("date", "validation", '"2000-02-29"'),
        ("datetime", "validation", '"2024-12-31T23:59:59+01:00"'),
        ("duration", "validation", '"P1DT12H"'),
        ("http url", "validation", '"https://www.example-2.org/a?b=1"'),
        ("http url", "validation", '"http://127.0.0.1:11434/"'),
        ("by enum", "validation", '{"dark blue": true}'),
        ("tagged union", "validation", '{"kind": "puppy"}'),
    ],
)
def test_ordinary_values_can_still_be_written(compile_guide, tmp_path, name, mode, value):
    schema = pydantic.TypeAdapter(TYPES[name]).json_schema(mode=mode)
    grammar = compile_guide("json", json.dumps(schema))
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(value).ids
    assert EOS_TOKEN_ID in allowed(grammar, tokens)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "patternProperties": {}},
        {"allOf": [{"required": ["a"]}, {"type": "object", "patternProperties": {"^x-": {}}}]},
    ],
)
def test_an_object_that_is_more_than_a_dictionary_stays_open(compile_guide, tmp_path, schema):
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode('{"a": 1}').ids
    assert EOS_TOKEN_ID in allowed(compile_guide("json", json.dumps(schema)), tokens)


def test_a_property_may_have_a_keywords_name(compile_guide, tmp_path):
    properties = {"format": {"const": {"format": "path"}}, "uniqueItems": {"const": 1}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    start = compile_guide("json", json.dumps(schema | {"type": "object"}))
    (text,) = random_answers(start, Tokenizer.from_file(str(tmp_path / "tokenizer.json")), 1)
    assert json.loads(text) == {"format": {"format": "path"}, "uniqueItems": 1}


@pytest.mark.parametrize(
    "source",
    [
        "{",
        "[" * 60_000,
        '{"properties": 3, "anyOf": 4}',
        '{"oneOf": [{"type": "object"}, {}], "discriminator": {"propertyName": "a"}}',
    ],
    ids=["cut short", "deep", "wrong types", "untagged"],
)
def test_a_schema_that_cannot_be_followed_is_refused(compile_guide, source):
    with pytest.raises(GuideError, match="json guide is not valid"):
        compile_guide("json", source)
