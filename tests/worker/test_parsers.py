import pytest
from tokenizers import Tokenizer, models

from baton.worker.parsers import Parsers, choose_parsers
from tests.support.folders import model_files, settings_for
from tests.support.parrot import save_parrot

TOOLS = "{{ tools | tojson }}"
QWEN3 = TOOLS + "<tool_call>{}</tool_call><think></think>"


def chosen(template, *flags, tokenizer=None):
    templates = {"default": template, "tool_use": template}
    return choose_parsers(settings_for("m", *flags), templates, tokenizer)


@pytest.mark.parametrize(
    ("text", "tool_call", "reasoning"),
    [
        ('<tool_call>\n{"name": ', "hermes", None),
        ("<tool_call></tool_call><think>", "hermes", "qwen3"),
        ("<tool_call>\n<function=name>", "qwen3_coder", None),
        ("<tool_call>f<arg_key>k</arg_key><arg_value></think>", "glm47", "qwen3"),
        ('<|start_header_id|>{"name": f, "parameters": p}', "llama3_json", None),
        ("[TOOL_CALLS] [", "mistral", None),
        ("respond with <|tool_call|>. Here is my thought process:", "mistral", "granite"),
        ("<|channel|>analysis<|channel|>commentary", "harmony", "gpt_oss"),
        ("<|tool_call>call:<|channel>thought", "gemma4", "gemma4"),
        ("<|tool_calls_section_begin|>", "kimi_k2", None),
        ("<｜tool▁calls▁begin｜>\n```json", "deepseek_v3", None),  # noqa: RUF001
        ("<｜tool▁calls▁begin｜></think>", "deepseek_v3_1", "qwen3"),  # noqa: RUF001
        ("functools[", "phi4", None),
    ],
)
def test_the_parsers_follow_from_the_template(text, tool_call, reasoning):
    assert chosen(TOOLS + text) == Parsers(tool_call, reasoning, None)


@pytest.mark.parametrize(
    "text", ["", "[TOOL_CALLS]f[ARGS]", "<tool_call>f\n<arg_key>k</arg_key>\n<arg_value>"]
)
def test_calls_that_no_parser_reads_are_a_problem_that_names_the_flag(text):
    parsers = chosen(TOOLS + text)
    assert parsers.tool_call is None and "--dyn-tool-call-parser" in parsers.tool_problem
    assert chosen(TOOLS + text, "--dyn-tool-call-parser=jamba") == Parsers("jamba")


@pytest.mark.parametrize("template", ["", "tools <tool_call>", "{{ message.tools }}<tool_call>"])
def test_a_template_that_hides_the_tools_is_a_problem_with_any_parser(template):
    assert chosen(template).tool_call is None
    for flags in ((), ("--dyn-tool-call-parser=hermes",)):
        assert "--custom-jinja-template" in chosen(template, *flags).tool_problem


def test_none_gives_the_raw_text_and_no_problem():
    assert chosen(QWEN3, "--dyn-tool-call-parser=none") == Parsers(None, "qwen3")
    assert chosen(QWEN3, "--dyn-reasoning-parser=none") == Parsers("hermes", None)
    assert chosen("", "--dyn-tool-call-parser=none") == Parsers()


def test_reasoning_is_parsed_only_if_its_end_would_reach_the_parser():
    absent, special, plain = (Tokenizer(models.BPE()) for _ in range(3))
    special.add_special_tokens(["</think>"])
    plain.add_tokens(["</think>"])
    found = [chosen(QWEN3, tokenizer=each).reasoning for each in (absent, special, plain)]
    assert found == [None, None, "qwen3"]


def test_a_custom_template_takes_the_place_of_the_models(tmp_path):
    model = save_parrot(tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text(QWEN3)
    (custom := tmp_path / "custom.jinja").write_text(TOOLS + "[TOOL_CALLS]")
    assert model_files(settings_for(model)).parsers == Parsers("hermes", "qwen3")
    given = settings_for(model, f"--custom-jinja-template={custom}")
    assert model_files(given).parsers == Parsers("mistral")
