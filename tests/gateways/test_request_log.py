import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from baton.gateways.refusal import RefusalError
from baton.gateways.request_log import RequestLog, add_reply_headers
from baton.runtime.gateway_link import QUEUE_FULL_MESSAGE


@pytest.mark.parametrize(
    ("has_begun", "reason", "level"),
    [
        (False, "no worker", "WARNING"),
        (True, "no worker", "ERROR"),
        (True, QUEUE_FULL_MESSAGE, "WARNING"),
    ],
)
async def test_a_503_is_an_error_if_a_fault_cuts_an_answer_off(caplog, has_begun, reason, level):
    request = make_mocked_request("POST", "/v1/completions")
    log = RequestLog.begin(request, log_served=False)
    if has_begun:
        await add_reply_headers(request, web.StreamResponse())
    log.note_refusal(RefusalError(503, reason))
    assert [record.levelname for record in caplog.records] == [level]
