"""Requests in plain English, made from a seed. Pure."""

import random
import re
from typing import NamedTuple

from baton.bench.workloads.synthetic import Fixed, LengthRange

DEFAULT_LENGTHS = Fixed(
    requests=32, input_tokens=LengthRange(100, 400), output_tokens=LengthRange(128, 128)
)

_KINDS = ("story", "letter", "field report", "diary", "news article", "lecture", "interview")
_SENTENCES = (
    "{time}, {person} found {thing} near {place}.",
    "Nobody at {place} could explain why {event}.",
    "{person} wrote {number} pages about {topic}, and most of them turned out to be {quality}.",
    "It is often said that {topic} is {quality}, but {person} had good reasons to doubt it.",
    "When {event}, {person} decided to {action}.",
    "The way to {place} took {number} days, because {event}.",
    '"We should {action} before it is too late," said {person}.',
    "What does {thing} have to do with {topic}?",
    "{person} paid {number} coins for {thing}, which seemed {quality} to {person}.",
    "{time} the council met at {place} and voted to {action}.",
    "There are two ways to learn about {topic}: one can {action}, or one can ask {person}.",
    "Although {event}, about {number} people came to see {thing}.",
    "{person} still believes that {event} only because someone had moved {thing}.",
    "The plan to {action} was {quality}, and it changed how people thought about {topic}.",
)
_FILLERS = {
    "time": "last winter|at dawn|on the third day|many years later|just before noon|"
    "in the spring|after the storm|late that evening|during the harvest",
    "person": "the old pilot|a young doctor|my sister|the mayor|our teacher|a tired baker|"
    "the captain|an honest judge|the new engineer|a farmer from the north|Maria|Daniel",
    "thing": "a broken clock|a box of letters|an iron key|a map of the coast|a glass engine|"
    "a bag of seeds|the only radio|a painted door|a small green boat|the missing ledger",
    "place": "the harbor|the old library|the train station|a mountain village|the market|"
    "the river bridge|the observatory|an empty factory|the edge of the forest",
    "event": "the river rose overnight|the lights went out|the price of bread doubled|"
    "the birds left early|the ship came back empty|the well ran dry|the machine kept running|"
    "the mail stopped coming|the numbers did not add up",
    "topic": "the weather|ancient trade|the human heart|prime numbers|cooking with rice|"
    "the motion of planets|computer memory|folk music|the law of the sea|keeping bees",
    "quality": "simple|dangerous|wrong|surprisingly useful|too expensive|beautiful|"
    "hard to believe|older than the town",
    "action": "build a second road|measure everything again|sell the house|wait for the rain|"
    "write to the newspaper|open a school|follow the tracks|take the engine apart",
}


class TextRequest(NamedTuple):
    prompt: str
    max_tokens: int


def make_requests(
    prompt_seed: int, lengths: Fixed = DEFAULT_LENGTHS, seed: int = 0
) -> list[TextRequest]:
    """`seed` draws the lengths. A word counts as a token, so that no tokenizer is needed."""
    return [
        TextRequest(_prompt(f"{prompt_seed} {index}", spec.input_tokens), spec.output_tokens)
        for index, spec in enumerate(lengths.sample(seed))
    ]


def _prompt(key: str, num_words: int) -> str:
    rng = random.Random(key)
    # The number comes first, so that no two prompts share a block of a prefix cache.
    words = f"{rng.randrange(10**9)}: Continue this {rng.choice(_KINDS)} at length.".split()
    while len(words) < num_words:
        words += _sentence(rng).split()
    # After a whole sentence a model may end its answer at once, which leaves nothing to compare.
    return " ".join(words[:num_words]).rstrip('.?,:"')


def _sentence(rng: random.Random) -> str:
    def fill(slot: re.Match[str]) -> str:
        if slot[1] == "number":
            return str(rng.randint(2, 99))
        return rng.choice(_FILLERS[slot[1]].split("|"))

    text = re.sub(r"\{(\w+)\}", fill, rng.choice(_SENTENCES))
    return text[0].upper() + text[1:]
