import pytest
from tokenizers import Tokenizer, decoders, models

from baton.api.detokenizer import IncrementalDetokenizer
from baton.api.options import parse_options
from baton.api.prompt_encoder import PromptEncoder
from baton.contract import Sampling


@pytest.fixture
def tokenizer():
    """It spells everything in byte tokens, as Llama 2's does with what its vocabulary lacks."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@pytest.mark.parametrize("prompt", ["Hi", "😀😀", "鱻鱻"])
def test_a_prompt_that_ends_in_byte_tokens_does_not_garble_the_answer(tokenizer, prompt):
    answer = IncrementalDetokenizer(
        tokenizer, parse_options({}, Sampling(), []), tokenizer.encode(prompt).ids
    )
    assert answer.add(tokenizer.encode("😀!").ids) + answer.flush() == "😀!"


@pytest.mark.parametrize(
    "shown", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"]
)
def test_a_template_gets_text_in_the_form_that_it_reads(tokenizer, tmp_path, shown):
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}[" + shown + "]{% endfor %}")
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "user", "content": [{"type": "text", "text": "there"}]},
    ]
    prompt = PromptEncoder(tmp_path, tmp_path, template).encode_chat(messages, None)
    assert tokenizer.decode(list(prompt)) == "[Hi][there]"
