"""Input processors. An image's embeddings are a hash of its pixels and the processor's options."""

import hashlib

from .checkpoint import model_file
from .release import LEGACY


class DefaultInputProcessor:
    """A text model's. It ignores images."""

    def __init__(self, model, config):
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
        self._config = config

    def __call__(self, inputs, sampling_params):
        return self._tokenize(inputs, sampling_params), None

    def _tokenize(self, inputs, sampling_params):
        start = [self._config["bos_token_id"]] if sampling_params.add_special_tokens else []
        return start + self.tokenizer.encode(inputs["prompt"]).ids


class VisionInputProcessor(DefaultInputProcessor):
    support_mm_disagg = True

    def __call__(self, inputs, sampling_params):
        import PIL.Image

        pictures = inputs.get("multi_modal_data", {}).get("image", [])
        if not all(isinstance(each, PIL.Image.Image) for each in pictures):
            raise TypeError("an image must be a PIL image or a tensor")
        options = inputs.get("mm_processor_kwargs", {})
        rows = [
            each.width // 8 if options.get("do_image_splitting", True) else 4 for each in pictures
        ]
        embeddings = [
            hashlib.sha256(each.tobytes() + repr(options).encode()).digest() for each in pictures
        ]
        prompt = self._expand(self._tokenize(inputs, sampling_params), rows)
        return prompt, {"multimodal_data": list(zip(embeddings, rows, strict=True))}

    def with_handles(self, inputs, handles):
        if not inputs.get("prompt"):
            raise ValueError("Text prompt is required but not provided")
        if LEGACY and len(handles) != 1:
            raise NotImplementedError("Only one mm_handle is supported")
        rows = [each["tensor_size"][0] for each in handles]
        return self._expand(self.tokenizer.encode(inputs["prompt"]).ids, rows)

    def _expand(self, token_ids, rows):
        """An image's positions get an id beyond the vocabulary."""
        placeholder, sizes = self._config["image_token_id"], iter(rows)
        if token_ids.count(placeholder) != len(rows):
            raise IndexError("the numbers of images and of image tokens differ")
        filler = [self._config["vocab_size"] + 1]
        parts = (filler * next(sizes) if each == placeholder else [each] for each in token_ids)
        return [token_id for part in parts for token_id in part]
