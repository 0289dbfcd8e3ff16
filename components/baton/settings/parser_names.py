"""The names of Dynamo's parsers. They are listed here, so that a check needs no Dynamo runtime."""

from collections.abc import Collection

from baton.settings.schema.suggestions import suggestion

RAW = "none"  # as either flag's value

_TOOL_CALL = """
    deepseek-v4 deepseek_v3 deepseek_v3_1 deepseek_v3_2 deepseek_v4 deepseek_v41 deepseekv4 default
    gemma-4 gemma4 glm45 glm47 harmony hermes inkling jamba kimi-k3 kimi_k2 kimi_k25 kimi_k3
    llama3_json minimax-m3 minimax-m3-nom minimax_m2 minimax_m3 minimax_m3_nom mistral muse
    muse_glimmer nemotron_deci nemotron_nano phi4 pythonic qwen25 qwen3 qwen3_coder
"""
_REASONING = """
    basic deepseek-v4 deepseek_r1 deepseek_v3 deepseek_v3_1 deepseek_v3_2 deepseek_v4 deepseek_v41
    deepseekv4 gemma-4 gemma4 glm45 glm47 gpt_oss granite inkling kimi kimi-k3 kimi_k2 kimi_k25
    kimi_k3 minimax-m3 minimax_append_think minimax_m2 minimax_m3 mistral muse muse_glimmer
    nemotron3 nemotron_deci nemotron_nano nemotron_v3 qwen3 qwen3_coder step3
"""
TOOL_CALL_PARSERS = tuple(_TOOL_CALL.split())
REASONING_PARSERS = tuple(_REASONING.split())

# What vLLM and SGLang call a parser of the same format.
TOOL_CALL_SYNONYMS = {
    "deepseek_v31": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v3_2",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v3_1",
    "deepseekv32": "deepseek_v3_2",
    "gpt-oss": "harmony",
    "granite": "mistral",
    "llama3": "llama3_json",
    "llama4_json": "llama3_json",
    "minimax-m2": "minimax_m2",
    "openai": "harmony",
    "phi4_mini_json": "phi4",
    "qwen": "qwen25",
    "qwen3_xml": "qwen3_coder",
}
REASONING_SYNONYMS = {
    "deepseek-r1": "deepseek_r1",
    "gpt-oss": "gpt_oss",
    "minimax-append-think": "minimax_append_think",
    "minimax_m2_append_think": "minimax_append_think",
    "openai_gptoss": "gpt_oss",
}


def parser_problem(flag: str, name: str | None, known: Collection[str]) -> str | None:
    if name in (None, RAW, *known):
        return None
    return (
        f"{flag}: Dynamo has no {name!r}{suggestion(name, known, cutoff=0.8) or '.'} It has "
        f"{', '.join(known)}. Without the flag the parser follows the chat template, and `{RAW}` "
        "gives the raw text"
    )
