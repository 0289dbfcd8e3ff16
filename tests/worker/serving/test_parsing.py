"""tests/e2e/test_parsers.py shows that the frontend reads these outputs as intended."""

import pytest
from tokenizers import Tokenizer, decoders, models

from baton.contract import Guide, Request, Sampling, Stream, Tokens
from baton.runtime.gateway_link import WITH_TOOLS, WITHOUT_TOOLS
from baton.worker.parsers import Parsers
from baton.worker.serving.parsing.aids import ParserAids
from baton.worker.serving.parsing.hermes import HermesText

QWEN3 = Parsers("hermes", "qwen3")
EMPTY = "<tool_call></tool_call>"
PIECES = ["a", " b", "\n", '"', "\\", "{", "[\ufffd", "<", ">", "/tool_call", "tool_call"]
PIECES += ["<think>", "</think>", "</tool_call>", "<tool_call>"]


def aids(parsers=QWEN3, pieces=PIECES):
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Fuse()
    return ParserAids(parsers, tokenizer)


def ids(text):
    return tuple(map(PIECES.index, text.split("|")))


def edited(answer, prompt="a", kind=WITH_TOOLS, body=None, given=None, **request):
    """The text that the frontend's parsers would get."""
    request = Request("r", ids(prompt), **request)
    editor = (given or aids()).editor(request, body or {}, kind)
    outputs = [{"token_ids": [token], "index": 0} for token in ids(answer)]
    if editor:
        outputs = [each for output in outputs for each in editor.edited(output)]
    assert tuple(token for each in outputs for token in each["token_ids"]) == ids(answer)
    return "".join(each.get("text") or PIECES[each["token_ids"][0]] for each in outputs)


def joined_sizes(given, answer):
    join, stream, sizes = given.join(), Stream("r", None, None), []
    for number, token in enumerate(ids(answer)):
        stream.deliver(Tokens("r", number, (token,)))

    async def read():
        while sum(sizes) < len(ids(answer)):
            sizes.append(len(join(stream, await anext(stream)).token_ids))
        return sizes

    return read()


async def test_tokens_are_joined_except_where_a_marker_may_be():
    answer = " b|a|a|a|<|tool_call|\n| b|a|a|a|a|a"
    assert await joined_sizes(aids(), answer) == [1, 3, 1, 1, 1, 1, 5]
    assert await joined_sizes(aids(Parsers()), answer) == [13]


@pytest.mark.parametrize("parsers", [Parsers("phi4"), Parsers(None, "granite")])
def test_no_tokens_are_joined_for_a_parser_whose_markers_are_words(parsers):
    assert aids(parsers).join() is None


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (
            '<tool_call>|{|"|</tool_call>|"|</tool_call>',
            r'<tool_call>{"</tool_call\u003e"</tool_call>',
        ),
        ('<tool_call>|"|\\|"|<|/tool_call|>', r'<tool_call>"\"</tool_call\u003e'),
        ('<tool_call>|"|\\|\\|"|</tool_call>|{', r'<tool_call>"\\"</tool_call>{' + EMPTY),
        ('<tool_call>|"|<|a|>', '<tool_call>"<a>'),
        ('"|{|a|<', f'"{{{EMPTY}a<{EMPTY}'),
        ("<think>|{|</think>|{", "<think>{</think>{" + EMPTY),
        ("[\ufffd|{", "[\ufffd{"),
    ],
)
def test_hermes_sees_only_real_calls_and_their_real_ends(answer, text):
    assert edited(answer) == text


@pytest.mark.parametrize(
    "start", [["<think>", "</think>\n<tool_call>"], ["<think></think><tool_call>"]]
)
def test_an_output_of_several_tokens_may_end_the_reasoning_and_open_a_call(start):
    hermes = HermesText(has_call_token=True, parses_reasoning=True, is_thinking=False)
    outputs = [*start, '{"a": ', '"</tool_call>"}']
    assert list(map(hermes.mended, outputs)) == [*outputs[:-1], '"</tool_call\\u003e"}']


def test_a_call_is_not_broken_where_its_tag_takes_several_tokens():
    given = aids(pieces=PIECES[:-1])
    assert edited('<|tool_call|>|"|</think>', given=given) == r'<tool_call>"</think\u003e'


def test_the_state_follows_from_the_prompt_and_from_a_migrated_answer():
    assert edited("{|</think>|{", prompt="<think>|\n") == "{</think>{" + EMPTY
    resumed = {"prompt": '<think>|</think>|<tool_call>|"', "resumed_tokens": 3}
    assert edited("</tool_call>", **resumed) == r"</tool_call\u003e"
    assert edited("{", prompt='<tool_call>|"') == "{" + EMPTY


@pytest.mark.parametrize(
    "options",
    [
        {"kind": None},
        {"kind": WITHOUT_TOOLS},
        {"given": aids(Parsers("mistral"))},
        {"body": {"stop_conditions": {"stop": ["{"]}}},
        {"sampling": Sampling(guide=Guide("json", "{}"))},
    ],
)
def test_other_answers_keep_their_text(options):
    assert edited("{", **options) == "{"


@pytest.mark.parametrize(
    ("options", "opening"),
    [
        ({}, "</think>"),
        ({"kind": None, "body": {"require_reasoning": True}}, "</think>"),
        ({"given": aids(Parsers(None, "gpt_oss"))}, "<|channel|>final<|message|>"),
        ({"kind": None}, ""),
        ({"prompt": "<think>|</think>"}, ""),
        ({"given": aids(Parsers("hermes"))}, ""),
        ({"sampling": Sampling(guide=Guide("regex", ".*</think>a"))}, ""),
        ({"sampling": Sampling(guide=Guide("structural_tag", "{}"))}, ""),
    ],
)
def test_a_guided_chat_begins_outside_reasoning(options, opening):
    guided = {"prompt": "<think>|\n", "sampling": Sampling(guide=Guide("json", "{}"))}
    assert edited("a|a", **guided | options) == opening + "aa"
