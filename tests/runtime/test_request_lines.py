import json
import logging

import pytest

from baton.runtime.dynamo_log import DynamoLogEditor
from baton.runtime.request_lines import redacted, unserved_line

ID = "1d963511-1766-49dc-aa4f-98e5db583cf6"
FORGED = "x\n12:00:00 ERROR forged \x1b[31m\u2028\x9b"


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ('messages (["a (b) c", 7]) is invalid: no', "messages is invalid: no"),
        ("n (900) is invalid: too large", "n (900) is invalid: too large"),
        (
            r'invalid type: string "a \" b", expected f32',
            "invalid type: string '...', expected f32",
        ),
        ('got "a text that was cut', "got '...'"),
        ("cannot fetch https://user:key@host/a?sig=1 now", "cannot fetch https://... now"),
        ("x" * 5000, "x" * 240 + "..."),
    ],
    ids=range(6),
)
def test_a_reason_keeps_its_words_and_not_the_clients(reason, expected):
    assert redacted(reason) == expected


def test_only_a_fault_is_an_error():
    levels = {status: unserved_line(status, "").level for status in (400, 501, 429, 503, 500, 502)}
    assert list(levels.values()) == [
        *[logging.INFO] * 2,
        *[logging.WARNING] * 2,
        *[logging.ERROR] * 2,
    ]


def dynamo(level, message, **fields):
    record = {"time": "2026-01-01T10:00:00.000000Z", "level": level, "message": message}
    return json.dumps(record | {"request_id": ID} | fields, separators=(",", ":"))


def edited(*lines, as_json=False, is_behind_gateway=False):
    return list(filter(None, map(DynamoLogEditor(as_json, is_behind_gateway).edit, lines)))


def ending(error_type, status, **fields):
    return [
        dynamo("ERROR", "request completed", status="error", error_type=error_type, **fields),
        dynamo("ERROR", "http response sent", status=status, **fields),
    ]


def test_a_gateway_leaves_the_frontend_its_faults_and_what_it_cannot_read():
    assert edited(*ending("validation", "400"), is_behind_gateway=True) == []
    (fault,) = edited(*ending("internal", "500"), is_behind_gateway=True)
    assert " ERROR A request failed: status=500 " in fault
    (tunnelled,) = edited(*ending("validation", "400", version="HTTP/2.0"), is_behind_gateway=True)
    assert " INFO Refused a request: status=400 " in tunnelled


def test_an_error_status_of_a_route_without_ids_is_an_error_only_if_it_is_a_fault():
    def sent(status):
        return dynamo("ERROR", "http response sent", status=status).replace("request_id", "span_id")

    assert edited(sent("404"), sent("503"), is_behind_gateway=True) == []
    lines = edited(sent("404"), sent("404"), sent("503"), sent("500"))
    assert [line.split()[1] for line in lines] == ["INFO", "INFO", "ERROR"]


def test_an_answer_that_is_lost_with_its_worker_is_an_error():
    lost = dynamo("WARN", "route request failed", **{"request.outcome": "worker_disconnected"})
    lines = (lost, *ending("unavailable", "503"))
    assert " ERROR A request failed: status=503 " in edited(*lines)[-1]
    assert len(edited(*lines, is_behind_gateway=True)) == 1  # the gateway may yet serve it


def test_requests_that_share_an_id_get_a_line_each():
    def refused(reason):
        return [dynamo("ERROR", f"Internal server error: {reason}"), *ending("validation", "400")]

    first, second = edited(*refused("one"), *refused("two"))
    assert "reason=one" in first and "reason=two" in second


def test_a_full_queue_is_one_warning_with_the_workers_words():
    (line,) = edited(
        dynamo(
            "WARN", "route request failed", phase="Decode", **{"request.outcome": "unavailable"}
        ),
        dynamo("ERROR", "Internal server error: the queue is full"),
        dynamo("ERROR", "http response sent", status="503", uri="/v1/completions?key=secret"),
        as_json=True,
    )
    expected = {"level": "WARN", "reason": "the queue is full", "by": "decode", "request_id": ID}
    assert expected.items() <= json.loads(line).items() and "secret" not in line


def test_a_clients_text_neither_forges_a_line_nor_hides_one():
    (line,) = edited(dynamo("WARN", FORGED, x_request_id=f"route request completed {FORGED}"))
    assert line.isprintable() and f"request_id={ID}" in line


@pytest.mark.parametrize("as_json", [False, True])
def test_an_error_of_a_request_keeps_no_text_of_its_client(as_json):
    (line,) = edited(dynamo("WARN", "retrying", error='bad string "swordfish"'), as_json=as_json)
    assert "bad string" in line and "swordfish" not in line


def test_a_fault_outside_any_request_stays_an_error():
    line = '{"time":"2026-01-01T10:00:00.000000Z","level":"ERROR","message":"lost","line":7,"n":2}'
    assert edited(line)[0].endswith(" ERROR lost n=2")


@pytest.mark.parametrize("line", ['{"time":"never"}', '{"time":"', "INFO route request completed"])
def test_other_lines_pass_unchanged(line):
    assert edited(line) == [line]
