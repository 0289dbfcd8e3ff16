"""A request's id at the gateway, and the line that it gets if it is not served."""

import logging
import re
import uuid
from collections.abc import Mapping, Sequence
from contextvars import ContextVar

from aiohttp import web

from baton.gateways.refusal import RefusalError
from baton.runtime.gateway_link import QUEUE_FULL_MESSAGE
from baton.runtime.request_lines import LONGEST_ID, as_pairs, is_probe, unserved_line

logger = logging.getLogger(__name__)

_ID_HEADER = "x-request-id"
# A gateway may stand before another, whose reply then says that the line has been written.
_LOGGED_HEADER = "baton-logged"
_RESPONSE_ID = re.compile(rb'"id": ?"((?:chatcmpl-|cmpl-|resp_|msg_)[0-9a-f-]{32,36})"')
_SEARCHED_BYTES = 4096
_UNRELATED_IDS = ("resp_", "msg_")  # the others hold the id under which the workers log

_current: ContextVar["RequestLog | None"] = ContextVar("request_log", default=None)


class RequestLog:
    def __init__(self, request: web.Request, log_served: bool) -> None:
        given = request.headers.get(_ID_HEADER, "")
        self.id = given if given and given.isprintable() else str(uuid.uuid4())
        self._path = request.rel_url.raw_path
        self._log_served = log_served
        self._response_id: str | None = None
        self.is_logged = False
        self.has_replied = False  # with the headers, at least

    @classmethod
    def begin(cls, request: web.Request, log_served: bool) -> "RequestLog":
        """It is the current one for the rest of this task, and of the tasks that it starts."""
        _current.set(log := cls(request, log_served))
        return log

    @staticmethod
    def current() -> "RequestLog":
        log = _current.get()
        assert log is not None
        return log

    def note_answer(self, first_piece: bytes) -> None:
        if not (found := _RESPONSE_ID.search(first_piece, 0, _SEARCHED_BYTES)):
            return
        self._response_id = found[1].decode()
        if self._log_served and self._response_id.startswith(_UNRELATED_IDS):
            fields = {"response_id": self._response_id, "request_id": self.id[:LONGEST_ID]}
            logger.info("Answering a request: %s", as_pairs(fields), extra={"fields": fields})

    def note_refusal(self, refusal: RefusalError, fault: BaseException | None = None) -> None:
        if self.is_logged or (fault is None and is_probe(self._path)):
            return
        self.is_logged = True
        line = unserved_line(
            refusal.status,
            refusal.message,
            is_cut_off=self.has_replied and not refusal.message.endswith(QUEUE_FULL_MESSAGE),
            by=refusal.source,
            path=self._path,
            request_id=self.id,
            response_id=self._response_id,
        )
        logger.log(line.level, "%s", line.message, exc_info=fault, extra={"fields": line.fields})


async def add_reply_headers(_: web.Request, response: web.StreamResponse) -> None:
    if (log := _current.get()) is None:  # malformed HTTP is answered before any middleware
        return
    log.has_replied = True
    response.headers[_ID_HEADER] = log.id
    if log.is_logged:
        response.headers[_LOGGED_HEADER] = "1"


def with_request_id(headers: Sequence[tuple[str, str]]) -> Sequence[tuple[str, str]]:
    """For a call to a frontend, which then logs the current request's id beside its own."""
    if (log := _current.get()) is None:
        return headers
    kept = [each for each in headers if each[0].lower() != _ID_HEADER]
    return [*kept, (_ID_HEADER, log.id)]


def note_reply_headers(headers: Mapping[str, str]) -> None:
    if _LOGGED_HEADER in headers and (log := _current.get()) is not None:
        log.is_logged = True
