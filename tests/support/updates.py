"""Two sets of weights for one tiny model, and a way to tell by their bits which an `LLM` has."""

from transformers import AutoModelForCausalLM

from tests.support.tiny_families import save_named_model

PROMPT = list(range(10, 80))  # more than two blocks, so that a cache which is stale shows


def save_pair(folder, name):
    return [save_named_model(folder / f"{name}-{seed}", name, seed=seed) for seed in (0, 1)]


def trainer(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def bits(llm):
    return llm.sample([PROMPT], 2, max_tokens=3, seed=1), llm.score([PROMPT[:9]])


def client(llm):
    return llm._engine._async_engine.client
