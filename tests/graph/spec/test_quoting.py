"""`ssh-options` as one text."""

import shlex

import pytest

from baton.errors import BatonError
from tests.support.plans import DECODE, graph_of


def options(text):
    graph = graph_of(DECODE + "nodes: {a: {ssh-options: ${GIVEN}}}", {"GIVEN": text})
    return list(graph.nodes["a"].ssh_options)


@pytest.mark.parametrize(
    "text",
    [
        " -p  2222\t-oCiphers=a,b ",
        """-o "ProxyCommand=ssh -W %h:%p 'the gate'" -i 'my key'""",
        """-oProxyCommand="nc \\"a b\\" 22" -i my\\ key -F '' #1""",
        shlex.join(["-i", "it's $(touch owned) `a` $HOME * \\"]),
    ],
)
def test_quotes_group_words_as_in_a_shell(text):
    assert options(text) == shlex.split(text)


def test_a_backslash_and_a_lone_apostrophe_within_a_word_are_plain():
    assert options(r"-l DOMAIN\me -i /o'neil/key") == ["-l", r"DOMAIN\me", "-i", "/o'neil/key"]


def test_the_items_of_a_list_are_left_as_they_are():
    graph = graph_of(DECODE + """nodes: {a: {ssh-options: [-o, 'IdentityFile="a b"']}}""")
    assert graph.nodes["a"].ssh_options == ("-o", 'IdentityFile="a b"')


@pytest.mark.parametrize("text", ["-i 'my key", '-oUser="me', "-oUser='me", '-i a"b'])
def test_an_open_quote_is_refused_with_its_line(text):
    with pytest.raises(BatonError, match=r":2: ssh-options: the quote . at character \d is not"):
        options(text)
