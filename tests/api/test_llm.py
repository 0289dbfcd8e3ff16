import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

from baton import LLM, BatonError
from baton.settings import engine_choice
from tests.support.graphs import LETTERS
from tests.support.parrot import save_parrot, say
from tests.support.processes import wait_until
from tests.support.tiny_models import VOCAB_SIZE
from tests.support.trtllm import CURRENT, fake_package

GREEDY = {"temperature": 0} | LETTERS
ENDLESS = {"max_length": 2000, "ignore_eos": True} | LETTERS
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        yield llm


def load(llm):
    return llm._engine._async_engine.client.load


def tokens_until_idle(llm, since):
    wait_until(lambda: not any(load(llm).requests.values()), "an idle engine")
    assert not load(llm).blocks["active"]
    return load(llm).generated_tokens - since


def test_importing_the_package_loads_nothing_else():
    code = "import sys, baton; print(*sys.modules); baton.LLM, baton.serve; print(*sys.modules)"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    bare, with_api = (set(line.split()) for line in lines)
    assert [name for name in bare if name.startswith("baton")] == ["baton"]
    assert not with_api & {"torch", "transformers", "dynamo", "runpod"}


def test_a_long_list_is_batched_and_comes_back_in_order_with_a_bar(llm, capsys):
    few = [f"prompt {number}" for number in range(7)]
    alone = [llm.generate(prompt, 3, **GREEDY) for prompt in few]
    assert len(set(alone)) > 3 and capsys.readouterr().err == ""
    sizes = []
    llm._engine._async_engine.client.add_listener(
        lambda out: sizes.extend(s.batch_size for s in out.steps)
    )
    assert llm.generate(few * 80, 3, **GREEDY) == alone * 80  # more than a worker would queue
    assert max(sizes) == 8
    assert "560/560" in capsys.readouterr().err


def test_prompts_and_numbers_may_come_in_other_forms(llm):
    (text,) = llm.generate(["d"], 256, 0, **LETTERS)
    assert len(text) == 256 and llm.generate("d", **GREEDY) == text
    assert llm.generate(np.array([[70]]), np.int64(9), np.float32(0), **LETTERS) == [text[:9]]
    assert llm.generate(iter(["d"]), max_tokens=9, top_k=1, **LETTERS) == [text[:9]]
    assert llm.generate([]) == []
    assert llm.chat([HELLO, HELLO], 4, **GREEDY) == [llm.chat(HELLO, 4, **GREEDY)] * 2


def test_a_bias_takes_token_ids_in_any_form_and_up_to_the_whole_vocabulary(llm):
    whole = dict.fromkeys(range(VOCAB_SIZE), -100) | {70: 0}
    for bias in ({70: 100}, {"70": 100.0}, {np.int64(70): np.float32(100)}, whole):
        assert llm.generate("a", 3, logit_bias=bias) == "ddd"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate(["a", "b", ""]), "at index 2: the prompt has 0 tokens"),
        (lambda llm: llm.generate(["a", "b" * 2000]), "at index 1: .* context holds 2048"),
        (lambda llm: llm.generate(["a", None]), "text or a list of token ids"),
        (lambda llm: llm.generate([[10**6]]), "token id 1000000"),
        (lambda llm: llm.generate("\ud800"), "not valid Unicode"),
        (lambda llm: llm.generate(None), "expected a list"),
        (lambda llm: llm.generate("a", temprature=1), "did you mean 'temperature'"),
        (lambda llm: llm.generate("a", temperature="hot"), "temperature: Expected"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature is nan"),
        (lambda llm: llm.generate("a", n=2), "repeat the prompt"),
        (lambda llm: llm.generate("a", logit_bias=[5]), "logit_bias maps .* got list"),
        (lambda llm: llm.generate("a", logit_bias={"five": 1}), "logit_bias maps .*'five'"),
        (lambda llm: llm.generate("a", logit_bias={5.5: 1}), "logit_bias maps .* got `float`"),
        (lambda llm: llm.generate("a", logit_bias={5: 1, "5": 2}), "logit_bias .* more than once"),
        (lambda llm: llm.generate("a", logit_bias={259: 1}), "logit_bias has token id 259"),
        (lambda llm: llm.generate("a", logit_bias={-1: 1}), "logit_bias has token id -1"),
        (lambda llm: llm.generate("a", logit_bias={5: -101}), "logit_bias is -101"),
        (lambda llm: llm.generate("a", logit_bias={5: np.nan}), "logit_bias is nan"),
        (lambda llm: llm.stream("a", 0), "max_tokens is 0"),
        (lambda llm: llm.chat(["Hello"]), "a list of messages"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "only text"),
    ],
)
def test_bad_input_is_named_before_any_work(llm, call, words):
    before = load(llm).generated_tokens
    with pytest.raises(BatonError, match=words):
        call(llm)
    assert tokens_until_idle(llm, before) == 0


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"model": None}, "name the model once"),
        ({"hf_model_id_path": "other"}, "name the model once"),
        ({"model": "/absent"}, "does not exist"),
        ({"pipeline_parallel_size": 2}, '^pipeline_parallel_size is 2, .* use engine="trtllm"'),
        ({"tensor_parallel_size": 2, "moe_expert_parallel_size": 4}, "size is 4, which does not"),
        ({"moe_tensor_parallel_size": 2}, "^moe_tensor_parallel_size is 2"),
        ({"max_batch_size": 0}, "at least 1"),
        ({"dtype": "int3"}, "expected one of"),
        ({"numerics": "exact", "engine": "trtllm"}, '^numerics="exact": .* numerics="fast"$'),
        ({"backend": "tensorrt"}, "PyTorch backend"),
        ({"max_seq_length": 5}, "did you mean 'max_seq_len'"),
        ({"kv_cache_config": object()}, "kv_cache_config: expected text"),
        ({"num_kv_blocks": 10**9}, "does not fit .* lower num_kv_blocks"),
    ],
)
def test_a_bad_argument_is_named_as_a_keyword(tiny_model, keywords, words):
    with pytest.raises(BatonError, match=words):
        LLM(**{"model": tiny_model, "device": "cpu"} | keywords)


def test_a_dropped_stream_a_stop_string_and_a_failure_each_end_the_request(llm):
    before = load(llm).generated_tokens
    for _ in llm.stream("Hello", **ENDLESS):
        break
    llm.generate("Hello", 2000, stop="d", **LETTERS)
    with pytest.raises(BatonError, match="guide is not valid"):
        llm.generate(["Hello"] * 100, guided_regex="(", progress=False)
    assert 0 < tokens_until_idle(llm, before) < 1900


def test_ctrl_c_cancels_the_whole_list(llm):
    before = load(llm).generated_tokens

    def interrupt():
        wait_until(lambda: load(llm).generated_tokens > before, "the first token")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello"] * 40, **ENDLESS)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert tokens_until_idle(llm, before) < 8 * 1900
    assert len(llm.generate("Hello", 2, **GREEDY)) == 2


def test_threads_share_one_model(llm):
    lists = [[f"{thread} {number}" for number in range(10)] for thread in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda prompts: llm.generate(prompts, 4, **GREEDY), lists))
    assert together == [llm.generate(prompts, 4, **GREEDY) for prompts in lists]


async def test_its_whole_life_fits_inside_a_running_loop(tiny_model):
    threads = set(threading.enumerate())
    with LLM(hf_model_id_path=tiny_model, backend="pytorch", moe_expert_parallel_size=-1) as llm:
        stream = llm.stream("Hello", **ENDLESS)
        assert next(stream)
    with pytest.raises(BatonError, match=r"shut down|closed"):
        list(stream)
    with pytest.raises(BatonError, match="closed"):
        llm.generate("Hello")
    llm.close()
    wait_until(lambda: set(threading.enumerate()) <= threads, lambda: str(threading.enumerate()))


def test_dropping_the_last_reference_frees_the_engine(tiny_model):
    def engines():
        return sum(type(each).__name__ == "BuiltinEngine" for each in gc.get_objects())

    gc.collect()
    before = engines()
    stream = LLM(tiny_model, device="cpu").stream("Hello", 3, **GREEDY)
    assert engines() == before + 1
    assert len("".join(stream)) == 3
    assert engines() == before


def test_a_loaded_tokenizer_a_template_and_a_processor_take_effect(tmp_path):
    from transformers import AutoTokenizer

    model = save_parrot(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = say("{{ messages[0].content }}, {{ name }}")
    parrot = {"logits_processor": "tests.support.parrot:factory", "device": "cpu"}
    with LLM(model, tokenizer, **parrot) as llm:
        assert llm.chat(HELLO, chat_template_kwargs={"name": "世界"}) == "Hello, 世界"
    (tmp_path / "chat.jinja").write_text(say("from a file"))
    with LLM(model, custom_jinja_template=tmp_path / "chat.jinja", **parrot) as llm:
        assert list(llm.stream_chat(HELLO, stop="file")) == ["fr", *"om a "]


@pytest.mark.slow
def test_two_ranks_answer_as_one_does_and_leave_no_process(llm, tiny_model, monkeypatch):
    monkeypatch.setenv("BATON_ENGINE_CLIENT", "in-process")  # it is meant for workers
    prompts, before = ["Hello", "prompt 1"], set(psutil.Process().children(recursive=True))
    with LLM(tiny_model, tensor_parallel_size=2, device="cpu") as parallel:
        assert parallel.generate(prompts, 8, **GREEDY) == llm.generate(prompts, 8, **GREEDY)
        started = set(psutil.Process().children(recursive=True)) - before
        assert sum("follower_main" in " ".join(each.cmdline()) for each in started) == 1
    assert not [each for each in started if each.is_running()]


@pytest.mark.slow
def test_expert_groups_that_do_not_fit_the_model_are_refused_in_keywords(tiny_model):
    with pytest.raises(BatonError, match=r" expert_parallel_size is 2, but it has no experts"):
        LLM(tiny_model, tensor_parallel_size=2, moe_tensor_parallel_size=1, device="cpu")


def test_the_parallel_sizes_reach_tensorrt_llm(tiny_model):
    sizes = {
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "moe_expert_parallel_size": 2,
        "moe_tensor_parallel_size": 2,
    }
    found = engine_choice.Installation(version=CURRENT, gpus=8)
    with fake_package(CURRENT), mock.patch.object(engine_choice, "probe", return_value=found):
        from tensorrt_llm import llmapi

        section = llmapi.llm_args.KvCacheConfig(free_gpu_memory_fraction=0.5)
        real = llmapi.LLM.__init__
        with (
            mock.patch.object(llmapi.LLM, "__init__", autospec=True, side_effect=real) as built,
            LLM(tiny_model, **sizes, dtype="float16", kv_cache_config=section) as llm,
        ):
            texts = llm.generate(["Hello", "Bye"], 5, **GREEDY)
    assert [len(text) for text in texts] == [5, 5]
    given = built.call_args.kwargs
    defaults = {"max_batch_size": 8, "max_num_tokens": 8192, "backend": "pytorch"}
    assert given.items() >= (sizes | defaults | {"dtype": "float16"}).items()
    assert given["kv_cache_config"]["free_gpu_memory_fraction"] == 0.5
