"""The special tokens around a text prompt, against `transformers`."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from baton.api.prompt_encoder import PromptEncoder
from baton.bench.shapes import SPECIAL_TOKENS, save_byte_tokenizer
from baton.pretrained.tokenizer import adds_special_tokens, encode_prompt, load_tokenizer
from tests.support.tiny_models import add_special_tokens, edit_json

START, END = "<|im_start|>", "<|im_end|>"
TEXTS = ["hello", " hello he", f"he{START}llo", f"{END}hello", ""]


@pytest.fixture
def folder(tmp_path):
    save_byte_tokenizer(tmp_path)
    return tmp_path


def to_metaspace(folder):
    """As Mistral's, where a word at the very start gets a space and one after a token does not."""
    pieces = [*SPECIAL_TOKENS, *"▁helo", "▁h", "▁he"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "h"), ("▁h", "e")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)


def assert_as_in_transformers(folder):
    tokenizer, reference = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert [encode_prompt(tokenizer, text) for text in TEXTS] == reference(TEXTS).input_ids
    assert adds_special_tokens(tokenizer) == bool(reference("").input_ids)
    return tokenizer, reference


@pytest.mark.parametrize("prepare", [save_byte_tokenizer, to_metaspace])
def test_a_text_gets_one_start_token(folder, prepare):
    prepare(folder)
    add_special_tokens(folder)
    tokenizer, reference = assert_as_in_transformers(folder)
    for text in (START, f"{START}hello", f"{START} hello", f"{START}{START}hello"):
        assert [1, *encode_prompt(tokenizer, text)] == reference.encode(text)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("$A", f"{START}{START}a", [1, 1, 67]),
        (f"$A {END}", f"{START}{START}a", [1, 1, 67, 2]),
        (f"{START} $A {END}", f"{START}a", [1, 67, 2]),
        (f"{END} $A {END}", "", [2, 2]),
        (f"{START} <|pad|> $A", "a", [1, 0, 67]),
        (f"{START} <|pad|> $A", f"{START}<|pad|>a", [1, 0, 67]),
    ],
)
def test_only_an_added_start_is_ever_left_out(folder, template, text, expected):
    add_special_tokens(folder, template)
    assert encode_prompt(load_tokenizer(folder), text) == expected


@pytest.mark.parametrize("adds", [False, True])
def test_tokenizer_json_outranks_the_flags_of_the_config(folder, adds):
    to_metaspace(folder)
    if adds:
        add_special_tokens(folder)
    edit_json(folder / "tokenizer_config.json", add_bos_token=not adds, add_eos_token=True)
    tokenizer, _ = assert_as_in_transformers(folder)
    assert adds_special_tokens(tokenizer) == adds


@pytest.mark.parametrize("name", ["GPTNeoXTokenizer", "GPTNeoXTokenizerFast", None])
def test_olmos_tokenizer_ends_no_prompt_although_its_file_says_so(folder, name):
    add_special_tokens(folder, f"$A {END}")
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    edit_json(folder / "config.json", model_type="olmo")
    tokenizer, _ = assert_as_in_transformers(folder)
    assert not adds_special_tokens(tokenizer)


def test_python_gives_a_start_token_to_text_but_not_to_ids_or_chats(folder):
    add_special_tokens(folder)
    (template := folder / "template.jinja").write_text("{{ messages[0].content }}")
    encoder = PromptEncoder(folder, folder, template)
    assert encoder.encode("a") == encoder.encode(f"{START}a") == (1, 67)
    assert encoder.encode([67]) == (67,)
    assert encoder.encode_chat([{"role": "user", "content": "a"}], None) == (67,)
