"""A small random Idefics3 model, pictures for it, and what `transformers` answers about them."""

import functools
import hashlib
import io
import json
import random
from pathlib import Path

from tokenizers import Tokenizer

from baton.bench.shapes import BYTE_VOCAB_SIZE, save_byte_tokenizer
from baton.contract import Image
from tests.support.engines import BuiltinKit, request
from tests.support.tiny_models import TINY_SHAPE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNTILED = {"do_image_splitting": False}

_TILE, _PATCH, _SCALE = 32, 4, 2  # so a tile is 16 tokens, and an image at most 2 x 2 + 1 tiles
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_IMAGE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE_TOKEN_ID = BYTE_VOCAB_SIZE
UNTILED_TOKENS = 16 + 3  # in place of one placeholder

# Like SmolVLM's, it knows parts of the type "image", and not "image_url".
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif part['type'] == 'image' %}<image>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class VisionKit(BuiltinKit):
    """A kit for the built-in engine on a vision model. It also has the role `encode`."""

    def __init__(self, folder, **options):
        super().__init__(folder, **{"multimodal": True, "block_size": 8} | options)
        self.folder = folder

    def spec(self, role="aggregated", **limits):
        return super().spec(role, **{"encode_only": role == "encode", "handoff": True} | limits)

    def request(self, text, files=(), *args, **fields):
        """`text` has an <image> for each file. The rest is as in `engines.request`."""
        prompt = Tokenizer.from_file(f"{self.folder}/tokenizer.json").encode(text).ids
        return request(prompt, *args, images=contract_images(files), **fields)


def save_tiny_vision_model(folder, seed=0):
    """Write a whole model into `folder`, with no download, and return the folder as a string."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    folder = Path(folder)
    language = TINY_SHAPE | {"vocab_size": BYTE_VOCAB_SIZE + len(_IMAGE_TOKENS)}
    config = Idefics3Config(
        text_config={"model_type": "llama", "pad_token_id": 0, **language},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": _TILE,
            "patch_size": _PATCH,
        },
        scale_factor=_SCALE,
        image_token_id=IMAGE_TOKEN_ID,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    model = Idefics3ForConditionalGeneration(config)
    with torch.no_grad():  # large enough for every part to sway the answer
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    save_processor(folder)
    return str(folder)


def save_processor(folder):
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_IMAGE_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    kind, template = {"processor_class": "Idefics3Processor"}, {"chat_template": _CHAT_TEMPLATE}
    files = {
        "tokenizer_config": json.loads((folder / "tokenizer_config.json").read_text()) | template,
        "chat_template": template,
        "processor_config": kind | {"image_seq_len": (_TILE // _PATCH // _SCALE) ** 2},
        "preprocessor_config": kind
        | {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 2 * _TILE},
            "max_image_size": {"longest_edge": _TILE},
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def picture(seed, size=(64, 48)):
    """A PNG file of coloured squares."""
    import PIL.Image

    squares = PIL.Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    file = io.BytesIO()
    squares.resize(size, PIL.Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def contract_images(files):
    return tuple(Image(data, hashlib.sha256(data).digest()) for data in files)


@functools.cache
def reference_processor(folder):
    """Its tokenizer and chat template make the unexpanded prompt too."""
    from transformers import AutoTokenizer, Idefics3Processor

    from baton.engines.builtin.vision.processor import pillow_class

    # AutoProcessor would take torchvision's resampling, which rounds otherwise, or fail without it.
    parts = [pillow_class().from_pretrained(folder), AutoTokenizer.from_pretrained(folder)]
    settings, _ = Idefics3Processor.get_processor_dict(folder)
    return Idefics3Processor.from_args_and_dict(parts, settings)


@functools.cache
def _reference_model(folder):
    from transformers import Idefics3ForConditionalGeneration

    return Idefics3ForConditionalGeneration.from_pretrained(folder, dtype="float32").eval()


def reference_answer(folder, text, files, max_tokens, *, stops=False, **processor_kwargs):
    """(the expanded prompt's length, the greedy token ids) for a text with its placeholders.

    With `stops` the answer ends at the model's end-of-text token, which it includes.
    """
    import PIL.Image

    pictures = [PIL.Image.open(io.BytesIO(data)).convert("RGB") for data in files]
    inputs = reference_processor(folder)(
        text=[text], images=[pictures] if files else None, return_tensors="pt", **processor_kwargs
    )
    inputs.pop("token_type_ids", None)
    ending = {} if stops else {"eos_token_id": None}
    output = _reference_model(folder).generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, **ending
    )
    length = inputs["input_ids"].shape[1]
    return length, tuple(output[0, length:].tolist())
