import json

import pytest
from dynamo.llm import WorkerType
from msgspec.structs import replace

from baton.bench.shapes import save_byte_tokenizer
from baton.errors import BatonError
from baton.settings.resolve import resolve
from baton.worker.model_files import sampling_defaults
from baton.worker.parsers import Parsers, choose_parsers
from baton.worker.roles.registration import roles_needed, runtime_config
from tests.support.folders import frontend_files
from tests.support.scripted_client import INFO


def settings(*flags, model="m"):
    return resolve([f"--model={model}", "--engine=builtin", *flags], {}).settings


def folder_with(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).write_text(json.dumps({"from": folder.name}))
    return folder


def test_dynamo_learns_the_engines_limits():
    config = runtime_config(settings(), replace(INFO, data_parallel_size=2), Parsers())
    assert (config.context_length, config.total_kv_blocks, config.data_parallel_size) == (64, 20, 2)
    assert (config.max_num_seqs, config.max_num_batched_tokens) == (8, 32)


def test_dynamo_learns_the_api_settings():
    given = settings(
        "--dyn-tool-call-parser=hermes",
        "--dyn-reasoning-parser=qwen3",
        "--dyn-default-thinking-mode=disabled",
        "--dyn-structural-tag",
        "--no-exclude-tools-when-tool-choice-none",
        "--no-publish-kv-events",
    )
    config = runtime_config(given, INFO, choose_parsers(given, {}, None))
    assert (config.tool_call_parser, config.reasoning_parser) == ("hermes", "qwen3")
    assert config.get_engine_specific("default_thinking_mode") == "disabled"
    assert config.structural_tag["scope"] == "always"
    assert not config.exclude_tools_when_tool_choice_none
    assert config.kv_event_publishing_enabled is False


def test_none_is_a_parser_of_which_dynamo_does_not_hear():
    given = settings("--dyn-tool-call-parser=none", "--dyn-reasoning-parser=none")
    config = runtime_config(given, INFO, choose_parsers(given, {}, None))
    assert (config.tool_call_parser, config.reasoning_parser) == (None, None)


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(BatonError, match=r"--dyn-tool-call-parser.*'hermez'.*hermes"):
        settings("--dyn-tool-call-parser=hermez")


def test_decode_offers_to_serve_alone_only_if_it_can_prefill():
    assert [WorkerType.Decode] in roles_needed("decode", INFO)
    limited = replace(INFO, prefills_whole_context=False)
    assert roles_needed("decode", limited) == [[WorkerType.Prefill]]


def test_the_frontend_gets_the_models_config_with_the_chosen_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = folder_with(tmp_path / "model", "config.json", "tokenizer.json")
    other = folder_with(tmp_path / "other", "config.json", "tokenizer.json")
    save_byte_tokenizer(other)
    given = settings(f"--tokenizer={other}", model=model)
    folder = frontend_files(given)
    assert json.loads((folder / "config.json").read_text())["from"] == "model"
    links = {path.name: path.resolve().parent for path in folder.iterdir() if path.is_symlink()}
    assert links == {"tokenizer.json": other, "tokenizer_config.json": other}
    assert frontend_files(given) == folder, "Dynamo rejects a replica with another path"


@pytest.mark.parametrize(
    ("present", "missing"), [("config.json", "tokenizer.json"), ("tokenizer.json", "config.json")]
)
def test_a_missing_file_is_named(tmp_path, present, missing):
    with pytest.raises(BatonError, match=f"has no {missing}"):
        frontend_files(settings(model=folder_with(tmp_path / "model", present)))


@pytest.mark.parametrize("text", ["{", "[]", '{"top_k": "many"}'])
def test_a_broken_generation_config_is_named(tmp_path, text):
    (tmp_path / "generation_config.json").write_text(text)
    with pytest.raises(BatonError, match=r"generation_config\.json is not"):
        sampling_defaults(tmp_path)
