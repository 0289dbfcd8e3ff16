"""The language engine's part in a request with images."""

from functools import partial

from msgspec.structs import replace

from baton.contract import EncodedImage, EngineInfo, Failure, Ticket, output_limit
from baton.contract.limits import expansion_refusal
from baton.engines.builtin.core.sequence import SequenceGroup
from baton.engines.builtin.vision.prompt import expand, placeholder_problem
from baton.engines.builtin.vision.results import Embedded
from baton.engines.builtin.vision.service import ImageService


class ImageInputs:
    """A group is expanded when its embeddings come, or earlier and without them by a ticket."""

    def __init__(self, info: EngineInfo, service: ImageService) -> None:
        self.service = service
        self._info = info
        self._embedder = service.embedder

    def receive(self, group: SequenceGroup) -> str | None:
        """On the caller's thread, before the ticket is used. Return why the group is refused."""
        request = group.request
        refusal = placeholder_problem(request, self._embedder.image_token_id)
        if (
            refusal is None
            and request.ticket is not None
            and self._describes(request.ticket, group)
        ):
            images = request.ticket.images
            added = sum(len(image.token_ids) - 1 for image in images)
            if (refusal := expansion_refusal(request, self._info, added)) is None:
                self._expand(group, images)
        if request.image_ticket is not None and (refusal or group.images):
            self.service.release(request.image_ticket.images)
        return refusal

    def order(self, group: SequenceGroup) -> None:
        if not group.awaits_embeddings:
            group.awaits_embeddings = True
            unexpanded = partial(expansion_refusal, group.request, self._info)
            self.service.order(
                group, group.request, (lambda _: None) if group.images else unexpanded
            )

    def accept(self, group: SequenceGroup, embedded: Embedded) -> Failure | None:
        group.awaits_embeddings = False
        if embedded.failure is not None:
            return embedded.failure
        if not group.images:
            self._expand(group, embedded.images)
        elif embedded.images != tuple(each.image for each in group.images):
            return Failure("internal", "the prefill worker expanded the images otherwise")
        group.embeddings = embedded.rows
        return None

    def abandon(self, group: SequenceGroup) -> None:
        if group.awaits_embeddings:
            self.service.cancel(group)
        group.embeddings = ()  # a group is a cycle of references, which is freed only much later
        group.request = replace(group.request, images=())

    def _describes(self, ticket: Ticket, group: SequenceGroup) -> bool:
        keys = [self._embedder.key(image) for image in group.request.images]
        return ticket.layout == self._info.layout and keys == [each.key for each in ticket.images]

    def _expand(self, group: SequenceGroup, images: tuple[EncodedImage, ...]) -> None:
        prompt, placed = expand(group.request, images, self._embedder.image_token_id)
        request = replace(group.request, prompt=prompt, image_ticket=None)
        group.expand(request, output_limit(request, self._info), placed)
