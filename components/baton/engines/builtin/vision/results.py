"""What an engine hears from its image service."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from baton.contract import EncodedImage, Failure
from baton.transfer.events import TransferCrashed


@dataclass(frozen=True)
class Embedded:
    """The embeddings of a request. The images of an `encode` request come with leases."""

    owner: object
    images: tuple[EncodedImage, ...] = ()
    rows: tuple[torch.Tensor, ...] = ()
    failure: Failure | None = None


class ImagesChanged:
    """The counters or the leases have changed, so a new load snapshot is due."""


Post = Callable[[Embedded | ImagesChanged | TransferCrashed], None]
