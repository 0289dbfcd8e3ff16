"""Measures what FP8 does to a model's predictions of a text.

    python -m tests.engines.builtin.fp8_quality TEXT_FILE [--model M] [--tokens N]

The engine itself scores the text in bf16, in pieces, so on a GPU this runs the FP8 products, and
on either device attention reads the FP8 cache.
"""

import argparse
import asyncio
import math
from pathlib import Path
from statistics import fmean

from baton.contract import Sampling
from baton.pretrained.tokenizer import load_tokenizer
from baton.runtime.hub import model_folder
from tests.support.engines import BuiltinKit, answer, request, running

SETTINGS = {
    "bf16": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
SCORED = Sampling(temperature=0, prompt_logprobs=1)


async def score(spec, pieces):
    async with running(spec) as engine:
        responses = [await answer(engine, request(piece, 1, SCORED)) for piece in pieces]
    return [position for response in responses for position in response.choices[0].prompt_logprobs]


async def main(arguments):
    folder, size = model_folder(arguments.model), arguments.piece_tokens
    token_ids = load_tokenizer(folder).encode(arguments.text.read_text(encoding="utf-8")).ids
    starts = range(0, min(arguments.tokens, len(token_ids) - size + 1), size)
    pieces = [token_ids[start : start + size] for start in starts]
    kit = BuiltinKit(folder, device=arguments.device, dtype="bfloat16", cuda_graphs=False)
    plain = None
    for name, options in SETTINGS.items():
        scores = await score(kit.spec(**options), pieces)
        plain = plain or scores
        perplexity, baseline = (
            math.exp(-fmean(s.chosen for s in each)) for each in (scores, plain)
        )
        agreement = fmean(a.top[0][0] == b.top[0][0] for a, b in zip(scores, plain, strict=True))
        print(
            f"{name}: perplexity {perplexity:.3f} ({perplexity / baseline - 1:+.2%}) over "
            f"{len(scores):,} tokens; the same top token at {agreement:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=102_400)
    parser.add_argument("--piece-tokens", type=int, default=2048)
    asyncio.run(main(parser.parse_args()))
