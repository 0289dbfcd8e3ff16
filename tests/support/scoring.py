"""Scores answers as prompts, in each of the ways that an engine may run a request."""

import asyncio

from msgspec.structs import replace

from baton.contract import Sampling
from tests.support import exactness
from tests.support.engines import answer, request, running, split_answer


def scored(prompt, alternatives=0, max_tokens=1, n=1, **fields):
    sampling = Sampling(seed=0, n=n, prompt_logprobs=alternatives)
    return request(prompt, max_tokens, sampling, **fields)


def scores(response):
    """The prompt logprobs, which every choice must have."""
    assert response.failure is None, response.failure
    (shared,) = {choice.prompt_logprobs for choice in response.choices}
    return shared


class Answers:
    """Generated answers. Each method gives what scoring makes of `logprobs`, run in one way."""

    def __init__(self, kit, requests, answers):
        self._kit = kit
        self.requests, self.logprobs = [], []
        for asked, choices in zip(requests, answers, strict=True):
            token_ids, logprobs = choices[-1]
            self.requests.append(scored(asked.prompt + token_ids, asked.sampling.logprobs, 12))
            self.logprobs.append(logprobs)

    @classmethod
    async def generate(cls, kit, requests):
        return cls(kit, requests, await exactness.alone(kit, requests))

    async def crowded(self, seed):
        """From a cold cache and from a warm one, under drawn limits."""
        async with running(self._kit.spec(**exactness.draw_limits(seed, self.requests))) as engine:
            return [await self._score(lambda asked: answer(engine, asked)) for _ in range(2)]

    async def split(self):
        async with (
            running(self._kit.spec("prefill", max_num_tokens=100)) as prefill,
            running(self._kit.spec("decode")) as decode,
        ):
            return await self._score(lambda asked: split_answer(prefill, decode, asked))

    async def migrated(self):
        def resumed(asked):
            return replace(asked, prompt=(*asked.prompt, 5, 6, 7), resumed_tokens=3)

        async with running(self._kit.spec()) as engine:
            return await self._score(lambda asked: answer(engine, resumed(asked)))

    async def _score(self, answer_one):
        responses = await asyncio.gather(*map(answer_one, self.requests))
        return [
            tuple(replace(entry, rank=None) for entry in scores(each)[-exactness.ANSWER_TOKENS :])
            for each in responses
        ]
