"""The language engine's part in a request with images."""

from functools import partial

from msgspec.structs import replace

from baton.contract import EncodedImage, EngineInfo, Failure, Ticket, output_limit
from baton.contract.limits import expansion_refusal
from baton.engines.builtin.core import SequenceGroup
from baton.engines.builtin.vision.prompt import expand, placeholder_problem
from baton.engines.builtin.vision.results import Embedded
from baton.engines.builtin.vision.service import ImageService


class ImageInputs:
    """A prompt's image placeholders are expanded when the embeddings come, or from a ticket."""

    def __init__(self, info: EngineInfo, service: ImageService) -> None:
        self.service = service
        self._info = info
        self._embedder = service.embedder

    def receive(self, group: SequenceGroup) -> str | None:
        """Call it before the ticket is used, from any thread. Return why the request is refused."""
        request = group.request
        refusal = placeholder_problem(request, self._embedder.image_token_id)
        if refusal is None and request.ticket is not None and self._matches(request.ticket, group):
            images = request.ticket.images
            added = sum(len(image.token_ids) - 1 for image in images)
            if (refusal := expansion_refusal(request, self._info, added)) is None:
                self._expand(group, images)
        if request.image_ticket is not None and (refusal or group.images):
            self.service.release(request.image_ticket.images)
        return refusal

    def request_embeddings(self, group: SequenceGroup) -> None:
        if not group.embeddings_requested:
            group.embeddings_requested = True
            is_expanded = bool(group.images)  # then its length has been checked
            check = None if is_expanded else partial(expansion_refusal, group.request, self._info)
            self.service.submit(group, group.request, check)

    def accept(self, group: SequenceGroup, embedded: Embedded) -> Failure | None:
        group.embeddings_requested = False
        if embedded.failure is not None:
            return embedded.failure
        if not group.images:
            self._expand(group, embedded.images)
        elif embedded.images != tuple(placed.image for placed in group.images):
            return Failure("internal", "the prefill worker expanded the images otherwise")
        group.embeddings = embedded.rows
        return None

    def abort(self, group: SequenceGroup) -> None:
        if group.embeddings_requested:
            self.service.cancel(group)
        # The group is in a cycle of references, so it would keep its images for long.
        group.embeddings = ()
        group.request = replace(group.request, images=())

    def _matches(self, ticket: Ticket, group: SequenceGroup) -> bool:
        keys = [self._embedder.key(image) for image in group.request.images]
        return ticket.layout == self._info.layout and keys == [image.key for image in ticket.images]

    def _expand(self, group: SequenceGroup, images: tuple[EncodedImage, ...]) -> None:
        prompt, placed = expand(group.request, images, self._embedder.image_token_id)
        request = replace(group.request, prompt=prompt, image_ticket=None)
        group.expand(request, output_limit(request, self._info), placed)
