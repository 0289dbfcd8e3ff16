"""Where a prompt's images stand once their placeholders are expanded. No tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.contract import EncodedImage, Request


class PlacedImage(NamedTuple):
    image: EncodedImage
    start: int  # of its tokens in the expanded prompt
    positions: list[int]  # those among them that take an embedding, one for each of its rows


def placeholder_problem(request: Request, image_token_id: int) -> str | None:
    found = len(_placeholders(request, image_token_id))
    if found == len(request.images):
        return None
    return (
        f"the request has {len(request.images)} images, but its prompt has {found} image "
        "placeholders; the chat template must write one for each image, and the text none"
    )


def expand(
    request: Request, images: Sequence[EncodedImage], image_token_id: int
) -> tuple[tuple[int, ...], tuple[PlacedImage, ...]]:
    prompt: list[int] = []
    placed, copied = [], 0
    for index, image in zip(_placeholders(request, image_token_id), images, strict=True):
        prompt += request.prompt[copied:index]
        tokens = enumerate(image.token_ids, len(prompt))
        positions = [position for position, token in tokens if token == image_token_id]
        placed.append(PlacedImage(image, len(prompt), positions))
        prompt += image.token_ids
        copied = index + 1
    return (*prompt, *request.prompt[copied:]), tuple(placed)


def _placeholders(request: Request, image_token_id: int) -> list[int]:
    """A model can write the token too, so the answer so far of a migrated request has none."""
    asked = request.prompt[: len(request.prompt) - request.resumed_tokens]
    return [index for index, token in enumerate(asked) if token == image_token_id]
