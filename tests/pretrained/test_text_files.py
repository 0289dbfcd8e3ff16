"""Tokenizers, chat templates and end tokens, in each form in which a folder may have them."""

import json

import pytest
import sentencepiece

from baton.api.prompt_encoder import PromptEncoder
from baton.bench.shapes import save_byte_tokenizer
from baton.errors import BatonError
from baton.pretrained.chat_template import read_templates
from baton.pretrained.end_tokens import end_token_ids
from tests.support.folders import frontend_files, model_files, settings_for
from tests.support.tiny_models import edit_json

HI = [{"role": "user", "content": "Hi"}]
NAMED = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has no chat template."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (folder := tmp_path / "model").mkdir()
    save_byte_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    edit_json(folder / "config.json", model_type="llama", vocab_size=300)
    return folder


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            edit_json(folder / name, **content)
        else:
            (folder / name).write_text(content, encoding="utf-8")


def in_config(template):
    return {"tokenizer_config.json": {"chat_template": template}}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (in_config("D"), "DD"),
        (in_config(NAMED), "DT"),
        (in_config([{"default": "D"}]), "DD"),
        (in_config("old") | {"chat_template.jinja": "D"}, "DD"),
        (in_config("old") | {"chat_template.json": {"chat_template": "D"}}, "DD"),
        ({"chat_template.jinja": "D", "additional_chat_templates/tool_use.jinja": "T"}, "DT"),
        ({"additional_chat_templates/default.jinja": "D"}, "DD"),
    ],
    ids=["string", "list", "map", "jinja", "json", "folder", "only-folder"],
)
def test_a_template_is_found_in_each_place(folder, files, expected):
    write(folder, files)
    encoder = PromptEncoder(folder, folder, None)
    prompts = [encoder.encode_chat(HI, more) for more in (None, {"tools": [{"name": "f"}]})]
    assert prompts == [encoder.encode(letter) for letter in expected]
    served = frontend_files(settings_for(folder))
    assert "".join(read_templates(served).values()) == expected


@pytest.mark.parametrize("files", [{}, in_config(NAMED[:1])], ids=["none", "no-default"])
def test_a_chat_without_a_template_says_how_to_give_one(folder, files):
    write(folder, files)
    with pytest.raises(BatonError, match=r"^the model has no chat template.*custom_jinja_template"):
        PromptEncoder(folder, folder, None).encode_chat(HI, None)
    (notice,) = model_files(settings_for(folder)).notices
    assert "no chat template" in notice


def test_a_broken_template_is_refused_unless_another_takes_its_place(folder):
    write(folder, {"chat_template.jinja": "\n{% if %}"})
    with pytest.raises(BatonError, match="not valid Jinja, at its line 2"):
        model_files(settings_for(folder))
    (other := folder.parent / "other.jinja").write_text("{%- generation %}a{% endgeneration %}")
    assert model_files(settings_for(folder, f"--custom-jinja-template={other}")).notices == []


def test_the_frontends_folder_follows_the_models_and_never_writes_to_it(folder):
    write(folder, {"chat_template.jinja": "D"})
    config = (folder / "tokenizer_config.json").read_bytes()
    served = frontend_files(settings_for(folder))
    (folder / "chat_template.jinja").unlink()
    assert frontend_files(settings_for(folder)) == served
    assert not (served / "chat_template.jinja").is_symlink()
    assert json.loads((served / "tokenizer_config.json").read_text())["chat_template"]
    assert (folder / "tokenizer_config.json").read_bytes() == config


def test_the_frontend_gets_files_from_windows_as_plain_text(folder):
    files = {"chat_template.jinja": "A\nB", "generation_config.json": '{"eos_token_id": [2]}\n'}
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    served = frontend_files(settings_for(folder))
    assert {name: (served / name).read_bytes().decode() for name in files} == files


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({}, {}, [2]),
        ({"eos_token_id": [7, 8]}, {}, [7, 8, 2]),
        ({"eos_token_id": 7}, {"eos_token_id": [2, 9]}, [2, 9]),
        ({"text_config": {"eos_token_id": 7}}, {}, [7, 2]),
        ({"eos_token_id": [-1, 300]}, {}, [2]),
    ],
)
def test_the_end_tokens_are_the_models_and_the_tokenizers(folder, config, generation, expected):
    write(folder, {"config.json": config, "generation_config.json": generation})
    assert end_token_ids(folder, folder) == expected


def test_a_sentencepiece_model_gives_sentencepieces_tokens(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = "Plain words and\n        indented words, naïvely: 鱻"
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["plain words and        indented words"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    files = model_files(settings_for(folder))
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    assert files.tokenizer.encode(text, add_special_tokens=False).ids == expected
    assert files.end_ids == [2] and not (folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tokenizer.json", r"cannot read .*tokenizer\.json"),
        ("qwen.tiktoken", "only in tiktoken's format"),
        ("tokenizer.model", "is not a SentencePiece model"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused(folder, name, words):
    (folder / "tokenizer.json").unlink()
    (folder / name).write_text("IQ== 0\n")
    with pytest.raises(BatonError, match=f"{words}.*--tokenizer"):
        model_files(settings_for(folder))


def test_tiktoken_is_left_to_the_frontend_for_the_models_that_it_knows(folder):
    (folder / "tokenizer.json").unlink()
    write(folder, {"tiktoken.model": "IQ== 0\n", "config.json": {"model_type": "kimi_k2"}})
    assert (frontend_files(settings_for(folder)) / "tiktoken.model").exists()
