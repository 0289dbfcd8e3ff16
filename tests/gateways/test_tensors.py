"""The tensor parser, against what Triton's own client writes."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from baton.gateways.refusal import RefusalError
from baton.gateways.v2.tensors import pack_strings, parse_request

MOST = 64
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

_SHAPES = arrays.array_shapes(max_dims=3, max_side=3)
_NUMBERS = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
_FINITE = {"allow_nan": False, "allow_infinity": False}
_ARRAYS = arrays.arrays(object, _SHAPES, elements=st.text(max_size=5)) | arrays.arrays(
    _NUMBERS, _SHAPES, elements=_FINITE
)
_REQUESTS = st.lists(st.tuples(_ARRAYS, st.booleans()), min_size=1, max_size=3)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def written(request):
    """The body, and its header's length if it has binary tensors."""
    inputs = []
    for number, (array, is_binary) in enumerate(request):
        inputs.append(InferInput(f"t{number}", list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=is_binary)
    body, length = InferenceServerClient.generate_request_body(inputs)
    return body, length and str(length)


def refusal(body, length):
    """Why it is refused, or None if it parses into tensors that are whole."""
    try:
        _, tensors = parse_request(body, length, MOST)
    except RefusalError as error:
        assert error.status == 400
        return error.message
    assert all(len(each.values) == np.prod(each.shape, dtype=object) for each in tensors.values())
    return None


@quick
@given(_REQUESTS)
def test_what_the_client_writes_is_read_back(request):
    _, tensors = parse_request(*written(request), MOST)
    assert [(each.shape, each.values) for each in tensors.values()] == [
        (list(array.shape), array.flatten().tolist()) for array, _ in request
    ]


@quick
@given(_ARRAYS, st.integers(-9, 9).filter(bool))
def test_a_wrong_length_of_header_or_body_is_refused(array, error):
    body, length = written([(array, True)])
    assert refusal(body, str(int(length) + error))
    assert refusal(body[:error] if error < 0 else body + bytes(error), length)


@quick
@given(_ARRAYS, st.booleans(), st.data())
def test_any_value_in_any_field_parses_or_is_a_400(array, is_binary, data):
    body, length = written([(array, is_binary)])
    size = int(length or len(body))
    header = json.loads(body[:size])
    tensor = header["inputs"][0]
    places = [(header, key) for key in ("inputs", "outputs", "parameters", "id")]
    places += [(tensor, key) for key in ("name", "datatype", "shape", "data", "parameters")]
    places += [(tensor["shape"], 0), (tensor.setdefault("parameters", {}), "binary_data_size")]
    holder, key = data.draw(st.sampled_from(places))
    holder[key] = data.draw(_JSON)
    text = json.dumps(header).encode()
    refusal(text + body[size:], str(len(text)))


@quick
@given(_REQUESTS, st.data())
def test_any_damaged_byte_parses_or_is_a_400(request, data):
    body, length = written(request)
    damaged = bytearray(body)
    damaged[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    refusal(bytes(damaged), length)


@pytest.mark.parametrize(
    "length", ["", "abc", "-1", "+2", "2.0", "1_0", "\u0662", "99", "9" * 5000]
)
def test_the_header_length_must_be_a_count_within_the_body(length):
    assert "Inference-Header-Content-Length" in refusal(b'{"inputs": []}', length)


@pytest.mark.parametrize(
    "fields, blob, message",
    [
        ({"shape": [2**40, 2**40]}, b"", "the limit is 64"),
        ({"shape": [-1, -1]}, b"", "shape[0]"),
        ({"shape": [True]}, b"", "shape[0]"),
        ({"datatype": "TEXT"}, b"", "unknown datatype"),
        ({"data": ["a"]}, b"", "exactly one of"),
        ({}, None, "exactly one of"),
        ({}, b"\xff\xff\xff\xffa", "ends inside element 0"),
        ({}, b"\x01\x00", "ends inside element 0"),
        ({}, b"\x01\x00\x00\x00\xff", "not UTF-8"),
        ({}, pack_strings(["a", "b"]), "5 bytes after"),
        ({"datatype": "INT64"}, b"1234", "need 8"),
        ({"data": ["a", "b"]}, None, "has 2 values"),
        ({"data": [1]}, None, "not BYTES"),
        ({"datatype": "INT64", "data": [1.5]}, None, "not INT64"),
        ({"datatype": "INT8", "data": [128]}, None, "beyond the range"),
        ({"parameters": {"shared_memory_region": "r"}}, None, "shared memory"),
    ],
)
def test_a_refusal_names_its_cause(fields, blob, message):
    tensor = {"name": "t", "datatype": "BYTES", "shape": [1]} | fields
    if blob is not None:
        tensor["parameters"] = {"binary_data_size": len(blob)}
    text = json.dumps({"inputs": [tensor]}).encode()
    assert message in refusal(text + (blob or b""), str(len(text)))


def test_data_may_be_nested_and_a_name_may_not_repeat():
    tensor = {"name": "t", "datatype": "BYTES", "shape": [2, 1], "data": [["Hi"], ["Bye"]]}
    _, tensors = parse_request(json.dumps({"inputs": [tensor]}).encode(), None, MOST)
    assert tensors["t"].values == ["Hi", "Bye"]
    assert "twice" in refusal(json.dumps({"inputs": [tensor] * 2}).encode(), None)
