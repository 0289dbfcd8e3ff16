import typing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from baton.contract import PROTOCOL_VERSION, Abort, CodecError, End, Failure, Request, codec
from baton.contract.messages import Message, Ticket

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

_SCALARS = {
    inspect.IntType: st.integers(-(2**63), 2**64 - 1),
    inspect.FloatType: st.floats(allow_nan=False),
    inspect.StrType: st.text(max_size=8),
    inspect.BytesType: st.binary(max_size=8),
    inspect.BoolType: st.booleans(),
    inspect.NoneType: st.none(),
    inspect.AnyType: st.integers(0, 9) | st.text(max_size=4),
}


def values_of(kind):
    """Built from the types themselves, so that a new message or field is covered at once."""
    match kind:
        case inspect.StructType():
            fields = st.fixed_dictionaries(
                {each.name: values_of(each.type) for each in kind.fields}
            )
            return fields.map(lambda values: build(kind.cls, values))
        case inspect.UnionType():
            return st.one_of([values_of(each) for each in kind.types])
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=3).map(tuple)
        case inspect.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=3)
    return _SCALARS[type(kind)]


def build(cls, values):
    if cls is End:
        failure = values["failure"] or Failure("internal", "")
        values = values | {"failure": failure if values["reason"] == "error" else None}
    return cls(**values)


messages = values_of(inspect.type_info(Message))


def payload(body, version=PROTOCOL_VERSION):
    return msgspec.msgpack.encode([version, body])


@quick
@given(messages)
def test_a_message_comes_back_equal(message):
    assert codec.decode(codec.encode(message)) == message


@quick
@given(st.lists(messages, max_size=4), st.integers(1, 200))
def test_a_stream_may_be_cut_anywhere(sent, piece):
    data, decoder = b"".join(map(codec.encode_framed, sent)), codec.StreamDecoder()
    pieces = (data[start : start + piece] for start in range(0, len(data), piece))
    assert [message for each in pieces for message in decoder.feed(each)] == sent


@quick
@given(messages, st.data())
def test_a_truncated_message_is_an_error(message, data):
    whole = codec.encode(message)
    with pytest.raises(CodecError):
        codec.decode(whole[: data.draw(st.integers(0, len(whole) - 1))])


@quick
@given(messages, st.data())
def test_a_damaged_message_is_an_error_or_another_message(message, data):
    damaged = bytearray(codec.encode(message))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = codec.decode(bytes(damaged))
    except CodecError:
        return
    assert isinstance(decoded, Message)


@quick
@given(values_of(inspect.type_info(Ticket)))
def test_a_ticket_comes_back_from_text(ticket):
    assert codec.ticket_from_text(codec.ticket_to_text(ticket)) == ticket


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (payload({"type": "Hello"}, version=2), "version is 1 here and 2 in the message"),
        (payload({"type": "Hello"}), "Hello"),
        (payload({"type": "Abort", "request_id": "a", "why": 1}), "unknown field `why`"),
        (payload({"type": "Abort", "request_id": 7}), r"Expected `str`, got `int`.*request_id"),
        (payload({"type": "Abort"}), "missing required field `request_id`"),
        (
            payload({"type": "Request", "request_id": "a", "prompt": [], "sampling": {"k": 1}}),
            r"unknown field `k`.*sampling",
        ),
        (
            payload(
                {
                    "type": "OutputBatch",
                    "frames": [{"type": "End", "request_id": "a", "number": 0, "reason": "error"}],
                }
            ),
            "has a failure exactly when",
        ),
        (codec.encode(Abort("a")) + b"\0", "trailing"),
        (b"", "malformed"),
    ],
    ids=["version", "kind", "field", "type", "missing", "nested", "end", "trailing", "empty"],
)
def test_an_error_names_its_cause(data, words):
    with pytest.raises(CodecError, match=words):
        codec.decode(data)


def test_an_oversized_frame_is_refused_on_both_sides():
    with pytest.raises(CodecError, match="over the limit"):
        codec.encode(Abort("a" * codec.MAX_FRAME_BYTES))
    header = (codec.MAX_FRAME_BYTES + 1).to_bytes(4)
    with pytest.raises(CodecError, match="over the limit"):
        list(codec.StreamDecoder().feed(header))


def test_a_value_that_msgpack_cannot_hold_is_an_error():
    with pytest.raises(CodecError, match="cannot encode Request"):
        codec.encode(Request("a", (2**70,)))


@pytest.mark.parametrize("text", ["not base64!", "é", "AAAA", codec.ticket_to_text(Abort("a"))])
def test_other_text_is_no_ticket(text):
    with pytest.raises(CodecError):
        codec.ticket_from_text(text)


@pytest.mark.parametrize("kind", typing.get_args(Message), ids=lambda kind: kind.__name__)
def test_messages_are_frozen(kind):
    assert kind.__struct_config__.frozen
