import gc
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from baton import LLM, BatonError
from baton.api import weight_sources
from tests.support.processes import wait_until
from tests.support.tiny_families import save_named_model
from tests.support.updates import PROMPT, bits, client, save_pair, trainer

EMBEDDINGS, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
OPTIONS = {"device": "cpu", "num_kv_blocks": 12, "host_cache_gb": 0.01, "max_num_tokens": 128}


class Case:
    """A running model with old weights, and what a fresh start on the new ones gives."""

    def __init__(self, folder, name, **options):
        self.old, self.new = save_pair(folder, name)
        with LLM(self.new, **OPTIONS | options) as fresh:
            self.new_bits, self.new_layout = bits(fresh), client(fresh).info.layout
        self.llm = LLM(self.old, **OPTIONS | options)
        self.old_bits, self.old_layout = bits(self.llm), client(self.llm).info.layout
        assert self.old_bits != self.new_bits and self.old_layout != self.new_layout

    def state(self):
        return bits(self.llm), client(self.llm).info.layout


@pytest.fixture(scope="module", params=["llama-tied-sharded", "gemma"], ids=["native", "fallback"])
def running(request, tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("weights"), request.param)
    with case.llm:
        yield case


@pytest.fixture
def case(running):
    running.llm.update_weights(running.old)
    assert running.state() == (running.old_bits, running.old_layout)
    return running


def through_one_buffer(model):
    buffer = torch.empty(max(each.numel() for each in model.parameters()))
    for name, tensor in model.named_parameters():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())


SOURCES = {
    "folder": Path,
    "state dict": lambda folder: trainer(folder).state_dict(),
    "parameters": lambda folder: trainer(folder).named_parameters(),
    "float64": lambda folder: trainer(folder).double().state_dict(),
    "one buffer": lambda folder: through_one_buffer(trainer(folder)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_update_gives_the_bits_of_a_fresh_start(case, source, monkeypatch):
    monkeypatch.setattr(weight_sources, "_SHARD_BYTES", 2**17)
    case.llm.update_weights(SOURCES[source](case.new))
    assert case.state() == (case.new_bits, case.new_layout)


def test_weights_that_fit_into_16_bits_may_come_and_go(case, tmp_path):
    model = trainer(case.new).bfloat16()
    case.llm.update_weights(model.state_dict())
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, case.new, **OPTIONS) as fresh:
        assert bits(case.llm) == bits(fresh) != case.new_bits
    case.llm.update_weights(case.new)
    assert bits(case.llm) == case.new_bits


def test_nothing_of_the_source_is_kept(case, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tensors = {name: each.clone() for name, each in trainer(case.new).state_dict().items()}
    references = [weakref.ref(each) for each in tensors.values()]
    case.llm.update_weights(tensors)
    while tensors:
        tensors.popitem()[1].zero_()
    gc.collect()
    assert [each for each in references if each() is not None] == list(tmp_path.iterdir()) == []
    assert bits(case.llm) == case.new_bits


def with_last(value):
    return torch.cat([torch.ones(95), torch.tensor([value])])


def test_a_bad_update_is_named_and_changes_nothing(case, tmp_path):
    good = trainer(case.new).state_dict()

    def failing():
        yield from list(good.items())[:-2]
        raise BatonError("the trainer failed")

    other_rope = {"rope_theta": 77.0, "tie_word_embeddings": True}
    family = "gemma" if "gemma" in Path(case.new).name else "llama"
    for source, words in [
        ({name: good[name] for name in good if name != NORM}, f"lack {NORM}"),
        ({f"_orig_mod.{name}": good[name] for name in good}, "though they have _orig_mod"),
        (good | {"model.extra.weight": good[NORM]}, "no tensor model.extra.weight"),
        (good | {NORM: torch.ones(95)}, rf"{NORM} has the shape \(95,\)"),
        (good | {NORM: with_last(torch.nan)}, f"{NORM} has NaN"),
        (good | {NORM: with_last(-torch.inf)}, f"{NORM} has values that are infinite"),
        (good | {NORM: torch.ones(96, dtype=torch.int64)}, f"{NORM} is torch.int64"),
        (good | {NORM: torch.ones(96, device="meta")}, f"cannot read {NORM}"),
        (good | {NORM: [1.0]}, f"{NORM} is a list"),
        (good | {HEAD: good[HEAD] + 1}, f"{HEAD} differs from {EMBEDDINGS}"),
        (good | {EMBEDDINGS: good[HEAD][1:]}, EMBEDDINGS),
        ([*good.items(), (NORM, good[NORM])], f"{NORM} twice"),
        (failing(), "the trainer failed"),
        ({}, "no tensors"),
        (good.values(), "one item is a Tensor"),
        (trainer(case.new), r"pass its state_dict\(\)"),
        (tmp_path / "absent", "does not exist"),
        (save_named_model(tmp_path / "a", "mistral"), "its model_type is 'mistral'"),
        (save_named_model(tmp_path / "b", family, **other_rope), "another model: its rope"),
    ]:
        with pytest.raises(BatonError, match=words):
            case.llm.update_weights(source)
    assert case.state() == (case.old_bits, case.old_layout)


def test_both_tiers_of_the_cache_are_emptied(case):
    case.llm.sample([[first, *PROMPT] for first in range(8)], max_tokens=1)
    wait_until(lambda: client(case.llm).load.host_blocks["cached"], "blocks in the host cache")
    case.llm.update_weights(case.new)
    assert client(case.llm).load.blocks["free"] == 12
    # A copy that is under way counts as cached until it ends, though its blocks are forgotten.
    wait_until(lambda: not client(case.llm).load.host_blocks["cached"], "an empty host cache")
    before = client(case.llm).load.prompt_tokens["cached"]
    case.llm.sample([[first, *PROMPT] for first in range(8)], max_tokens=1)
    assert client(case.llm).load.prompt_tokens["cached"] == before


def test_calls_under_way_finish_on_the_old_weights(case):
    llm, options = case.llm, {"max_tokens": 3, "seed": 1}
    text = llm.generate("a", 30, seed=1, ignore_eos=True)
    unread = llm.stream("a", 30, seed=1, ignore_eos=True)
    first = next(unread)
    before = client(llm).load.prompt_tokens["cached"]
    with ThreadPoolExecutor() as pool:
        call = pool.submit(llm.sample, [PROMPT] * 24, 2, **options)
        wait_until(lambda: client(llm).load.prompt_tokens["cached"] > before, "the call")
        llm.update_weights(case.new)
        assert call.result() == case.old_bits[0] * 24
    assert first + "".join(unread) == text and bits(llm) == case.new_bits


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"quantization": "fp8", "dtype": "bfloat16"}),
        pytest.param(
            "llama-biases", {"numerics": "fast", "dtype": "bfloat16"}, marks=pytest.mark.slow
        ),
        pytest.param(
            "mixtral",
            {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["fp8 experts", "fast", "two ranks"],
)
def test_other_engines_refuse_and_take_updates_alike(tmp_path, name, options):
    case = Case(tmp_path, name, **options)
    with case.llm as llm:
        tensors = trainer(case.new).state_dict()
        with pytest.raises(BatonError, match=f"{HEAD} has NaN"):
            llm.update_weights(tensors | {HEAD: tensors[HEAD] * torch.nan})
        assert case.state() == (case.old_bits, case.old_layout)
        llm.update_weights(tensors)
        assert bits(llm) == case.new_bits
        llm.update_weights(case.old)
        assert case.state() == (case.old_bits, case.old_layout)
