"""One greedy prompt, through every way in."""

import pytest

from tests.support.gateways import gateway  # noqa: F401
from tests.support.graphs import SMOL

LENGTH = 16
TURN = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    "<|im_start|>assistant\n"
)


@pytest.mark.parametrize(
    ("prompt", "finish"),
    [("The capital of France is", "length"), (TURN, "stop")],
    ids=["cut", "whole"],
)
def test_all_give_the_same_text(gateway, runpod_worker, smol_llm, prompt, finish):  # noqa: F811
    greedy = {"max_tokens": LENGTH, "temperature": 0}
    served = gateway.openai().completions.create(model=SMOL, prompt=prompt, **greedy).choices[0]
    assert "Paris" in served.text and served.finish_reason == finish

    triton = {"text_input": prompt, "exclude_input_in_output": True} | greedy
    job = runpod_worker.queue.run({"prompt": prompt, "sampling_params": greedy})
    texts = {
        "Triton": gateway.post("/v2/models/ensemble/generate", triton).json()["text_output"],
        "KServe": gateway.sentences([prompt], max_length=LENGTH, temperature=0.0)[0],
        "RunPod": job.output[0]["choices"][0]["text"],
        "Python": smol_llm.generate([prompt], max_length=LENGTH, temperature=0)[0],
    }
    assert texts == dict.fromkeys(texts, served.text)
