import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.gateways.refusal import RefusalError
from baton.gateways.request_filter import unpinned


def spellings(word):
    """Each letter as itself or as either form of its JSON escape."""
    letters = [st.sampled_from([c, f"\\u{ord(c):04x}", f"\\u{ord(c):04X}"]) for c in word]
    return st.tuples(*letters).map("".join)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(spellings("nvext"), spellings("dp_rank")), min_size=1, max_size=3))
def test_no_spelling_or_repetition_keeps_a_pin(keys):
    members = [f'"{outer}": {{"{inner}": 1, "cache_salt": "s"}}' for outer, inner in keys]
    body = unpinned(f'{{{", ".join(members)}, "top_p": 0.10}}'.encode())
    assert body == b'{"nvext":{"cache_salt":"s"},"top_p":0.10}'


def test_a_later_null_does_not_hide_an_earlier_pin():
    assert unpinned(b'{"nvext": {"dp_rank": 1}, "nvext": null}') == b'{"nvext":null}'


def test_annotations_may_ask_but_not_instruct():
    annotations = ["x-bypass-remote-prefill", "token_ids", "baton-route-check", {}]
    body = json.dumps({"nvext": {"annotations": annotations}}).encode()
    assert json.loads(unpinned(body)) == {"nvext": {"annotations": ["token_ids"]}}


@pytest.mark.parametrize(
    "body", [b"", b'{"prompt": "nvext", "seed": 18446744073709551616}', b'{"prompt": "a\nb"}']
)
def test_a_body_without_nvext_is_left_alone(body):
    assert unpinned(body) == body


@pytest.mark.parametrize(
    "body",
    [
        b'{"nvext": [null, null, null, 5]}',
        b'["model", [null, null, null, 5]]',
        b'{"prompt": "a\nb", "nvext": {"dp_rank": 1}}',
        b'\xef\xbb\xbf{"nvext": {"dp_rank": 1}}',
        b'{"nvext": {"dp_rank": 1}, "\xff": 1}',
        '{"nvext": {"dp_rank": 1}}'.encode("utf-16"),
        pytest.param(b'{"nvext": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_a_body_that_could_hide_a_pin_is_refused(body):
    with pytest.raises(RefusalError) as refusal:
        unpinned(body)
    assert refusal.value.status == 400
