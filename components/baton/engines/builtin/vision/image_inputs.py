"""The language engine's part in a request with images."""

from functools import partial

from msgspec.structs import replace

from baton.contract import EncodedImage, EngineInfo, Failure, Ticket, output_limit
from baton.contract.limits import expansion_refusal
from baton.engines.builtin.core.sequence import Job
from baton.engines.builtin.vision.prompt import expand, placeholder_problem
from baton.engines.builtin.vision.results import Embedded
from baton.engines.builtin.vision.service import ImageService


class ImageJobs:
    """A job is expanded when its embeddings come, or earlier and without them by a ticket."""

    def __init__(self, info: EngineInfo, service: ImageService) -> None:
        self.service = service
        self._info = info
        self._embedder = service.embedder

    def receive(self, job: Job) -> str | None:
        """On the caller's thread, before the ticket is used. Return why the job is refused."""
        request = job.request
        refusal = placeholder_problem(request, self._embedder.image_token_id)
        if refusal is None and request.ticket is not None and self._describes(request.ticket, job):
            images = request.ticket.images
            added = sum(len(image.token_ids) - 1 for image in images)
            if (refusal := expansion_refusal(request, self._info, added)) is None:
                self._expand(job, images)
        if request.image_ticket is not None and (refusal or job.images):
            self.service.release(request.image_ticket.images)
        return refusal

    def order(self, job: Job) -> None:
        if not job.awaits_embeddings:
            job.awaits_embeddings = True
            unexpanded = partial(expansion_refusal, job.request, self._info)
            self.service.order(job, job.request, (lambda _: None) if job.images else unexpanded)

    def accept(self, job: Job, embedded: Embedded) -> Failure | None:
        job.awaits_embeddings = False
        if embedded.failure is not None:
            return embedded.failure
        if not job.images:
            self._expand(job, embedded.images)
        elif embedded.images != tuple(each.image for each in job.images):
            return Failure("internal", "the prefill worker expanded the images otherwise")
        job.embeddings = embedded.rows
        return None

    def abandon(self, job: Job) -> None:
        if job.awaits_embeddings:
            self.service.cancel(job)
        job.embeddings = ()  # a job is a cycle of references, which is freed only much later
        job.request = replace(job.request, images=())

    def _describes(self, ticket: Ticket, job: Job) -> bool:
        keys = [self._embedder.key(image) for image in job.request.images]
        return ticket.layout == self._info.layout and keys == [each.key for each in ticket.images]

    def _expand(self, job: Job, images: tuple[EncodedImage, ...]) -> None:
        prompt, placed = expand(job.request, images, self._embedder.image_token_id)
        request = replace(job.request, prompt=prompt, image_ticket=None)
        job.expand(request, output_limit(request, self._info), placed)
