"""Chooses Dynamo's parsers for tool calls and reasoning from the flags and the chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer

from baton.pretrained.chat_template import reads_variable
from baton.settings.parser_names import RAW
from baton.settings.worker import WorkerSettings

# A template spells out the form of a call, in its instructions or where it renders earlier ones.
# The first match counts, since several families share `<tool_call>`.
_CALL_FORMS: tuple[tuple[str, str | None], ...] = (
    (r"<\|channel\|>commentary", "harmony"),
    (r"<\|tool_call>", "gemma4"),
    (r"<\|tool_calls_section_begin\|>", "kimi_k2"),
    (r"<minimax:tool_call>", "minimax_m2"),
    (r"<｜tool▁calls▁begin｜>.*```json", "deepseek_v3"),  # noqa: RUF001
    (r"<｜tool▁calls▁begin｜>", "deepseek_v3_1"),  # noqa: RUF001
    (r"<tool_call>.*<function=", "qwen3_coder"),
    (r"</arg_key>(\s|\\n)+<arg_value>", None),  # GLM-4.5, whose arguments `glm47` would drop
    (r"<arg_key>", "glm47"),
    (r"\[ARGS]", None),  # later Mistral models, whose calls `mistral` does not find
    (r"\[TOOL_CALLS]", "mistral"),
    (r"<\|tool_call\|>", "mistral"),  # Granite 3 writes the same list after its special token
    (r"<tool_call>", "hermes"),
    (r"<TOOLCALL>", "nemotron_deci"),
    (r"<tool_calls>", "jamba"),
    (r"functools\[", "phi4"),
    (r"<\|tool_call_start\|>", "pythonic"),
    (r"<\|start_header_id\|>.*\"parameters\\?\": ", "llama3_json"),
)
_REASONING_FORMS = (
    ("<|channel|>analysis", "gpt_oss"),
    ("<|channel>", "gemma4"),
    ("[THINK]", "mistral"),
    ("Here is my thought process", "granite"),
)

_TOOLS_NOT_SHOWN = (
    "the model's chat template does not show tools to the model; give the workers one that does "
    "with --custom-jinja-template"
)
_NO_PARSER = (
    "no parser is known for the tool calls of the model's chat template, so they come back as "
    "text; name one with the workers' --dyn-tool-call-parser"
)


@dataclass(frozen=True)
class Parsers:
    tool_call: str | None = None
    reasoning: str | None = None
    tool_problem: str | None = None  # why a request's tools cannot be served

    def __str__(self) -> str:
        return f"{self.tool_call or RAW} for tool calls, {self.reasoning or RAW} for reasoning"


def choose_parsers(
    settings: WorkerSettings, templates: Mapping[str, str], tokenizer: Tokenizer | None
) -> Parsers:
    """`templates` are those in use, as `read_templates` names them. A flag wins over them."""
    with_tools = templates.get("tool_use", "")
    shows_tools = reads_variable(with_tools, "tools")
    tool_call = settings.dyn_tool_call_parser or (_call_parser(with_tools) if shows_tools else None)
    reasoning = settings.dyn_reasoning_parser or _reasoning_parser(
        "".join(templates.values()), tokenizer
    )
    problem = None
    if not shows_tools and tool_call != RAW:
        problem = _TOOLS_NOT_SHOWN
    elif tool_call is None:
        problem = _NO_PARSER
    return Parsers(
        None if tool_call == RAW else tool_call, None if reasoning == RAW else reasoning, problem
    )


def _call_parser(template: str) -> str | None:
    return next((name for form, name in _CALL_FORMS if re.search(form, template, re.DOTALL)), None)


def _reasoning_parser(template: str, tokenizer: Tokenizer | None) -> str | None:
    if name := next((name for form, name in _REASONING_FORMS if form in template), None):
        return name
    # `qwen3` serves every family with these tags, as it sees whether the prompt has opened one.
    # `deepseek_r1` and its like assume so, and take an answer without tags for reasoning.
    has_tags = "<think>" in template or "</think>" in template
    return "qwen3" if has_tags and _reaches_parser("</think>", tokenizer) else None


def _reaches_parser(tag: str, tokenizer: Tokenizer | None) -> bool:
    """The parser can miss a tag that comes in pieces, and never sees a special token."""
    if tokenizer is None:
        return True
    token_id = tokenizer.token_to_id(tag)
    return token_id is not None and tokenizer.decode([token_id]) == tag
