import numpy as np
import pytest
from dynamo.llm.exceptions import InvalidArgument
from tokenizers import Tokenizer, decoders, models

from baton.contract import Logprobs, Request
from baton.runtime.prompt_data import shortest_float32
from baton.worker.serving.prompt_describer import PromptDescriber


async def test_offsets_count_the_spaces_that_a_token_alone_would_lose(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁to": 0, "▁be": 1, "e": 2}, unk_token="e"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    migrated = Request("id", (0, 1, 2, 0, 1), resumed_tokens=1)
    echo = (await PromptDescriber(tmp_path).describe(migrated, None, echo=True))["echo"]
    assert (echo["text"], echo["text_offset"]) == ("to bee to", [0, 2, 5, 6])


async def test_a_model_with_no_tokenizer_json_gives_logprobs_but_no_echo(tmp_path):
    prompts, request = PromptDescriber(tmp_path), Request("id", (5, 6))
    data = await prompts.describe(request, [Logprobs(-np.inf, ((7, -0.5),), 9)], echo=False)
    position = {"6": {"logprob": -9999, "rank": 9}, "7": {"logprob": -0.5, "rank": 1}}
    assert data == {"prompt_logprobs": [None, position]}
    with pytest.raises(InvalidArgument, match=r"echo needs a tokenizer\.json"):
        await prompts.describe(request, None, echo=True)


def test_a_logprob_has_the_fewest_digits_that_name_its_float32():
    drawn = np.exp(np.random.default_rng(0).uniform(-20, 5, 2000))
    values = -np.concatenate([drawn, 2.0 ** np.arange(-30, 10), [0]]).astype(np.float32)
    assert list(map(shortest_float32, values.tolist())) == [float(str(each)) for each in values]
