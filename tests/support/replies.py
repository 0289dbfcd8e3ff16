"""One shape for what a client gets: chat or completion, streamed or not."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Said:
    """One choice."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    finish: str | None = None
    tokens: list = field(default_factory=list)
    # For each token, its log probability and then those of the alternatives.
    logprobs: list = field(default_factory=list)


@dataclass
class Reply:
    choices: list
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)

    @property
    def text(self):
        (only,) = self.choices
        return only.text

    @property
    def logprobs(self):
        return [value for choice in self.choices for token in choice.logprobs for value in token]


def ask(graph, *, prompt=None, chat=None, stream=False, on_chunk=lambda: None, **fields):
    """Greedy unless `fields` say otherwise. They go into the request's body as they are."""
    options = {"extra_body": fields}
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    answer = graph.complete(prompt, **options) if chat is None else graph.chat(chat, **options)
    parts = []
    for part in answer if stream else [answer]:
        on_chunk()
        parts.append(part.model_dump(warnings=False))
    choices = defaultdict(Said)
    for choice in (choice for part in parts for choice in part["choices"]):
        _add(choices[choice["index"]], choice)
    usage = parts[-1]["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return Reply(
        [choices[index] for index in range(len(choices))],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
    )


def _add(said, choice):
    message = choice.get("message") or choice.get("delta") or {}
    said.text += choice.get("text") or message.get("content") or ""
    said.reasoning += message.get("reasoning_content") or ""
    said.finish = choice["finish_reason"] or said.finish
    for call in message.get("tool_calls") or ():
        if name := call["function"]["name"]:
            said.calls.append([name, ""])
        said.calls[-1][1] += call["function"]["arguments"] or ""
    logprobs = choice["logprobs"] or {}
    for entry in logprobs.get("content") or ():
        said.tokens.append(entry["token"])
        said.logprobs.append([entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])])
    said.tokens += logprobs.get("tokens") or ()
    for index, value in enumerate(logprobs.get("token_logprobs") or ()):
        tops = logprobs["top_logprobs"][index].values() if logprobs["top_logprobs"] else ()
        said.logprobs.append([value, *sorted(tops, reverse=True)])
