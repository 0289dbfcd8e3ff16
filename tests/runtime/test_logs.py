import json
import subprocess
import sys

SCRIPT = """
import logging, sys
from baton.runtime.logs import configure_logging, tracebacks_only_in_the_log
configure_logging(as_json=True)
with tracebacks_only_in_the_log():
    try:
        {}["key"]
    except KeyError as error:
        logging.getLogger("baton").exception("Request %s.7 failed", sys.argv[1])
        sys.excepthook(KeyError, error, None)
"""


def test_json_logs_keep_a_traceback_on_one_line_and_catch_what_dynamo_prints():
    request_id = "1d963511-1766-49dc-aa4f-98e5db583cf6"
    command = [sys.executable, "-c", SCRIPT, request_id]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    logged, printed = map(json.loads, output.splitlines())
    assert (logged["level"], logged["request_id"]) == ("ERROR", request_id)
    assert "line 7" in logged["exception"]
    assert printed["message"] == "KeyError: 'key'"


FORGING = r"""
import logging, sys
from baton.runtime.logs import configure_logging, tracebacks_only_in_the_log
configure_logging(as_json=False)
text = "x\n12:00:00 ERROR forged \x1b[31m"
with tracebacks_only_in_the_log():
    logging.getLogger("baton").error("%s", text, exc_info=ValueError(text))
    refusal = type("InvalidArgument", (Exception,), {"__module__": "dynamo._core"})
    sys.excepthook(refusal, refusal(text), None)
    print("dyn", "and others print on", file=sys.stderr)
"""


def test_no_text_begins_a_line_of_its_own_and_a_refusal_is_not_printed():
    command = [sys.executable, "-c", FORGING]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    escaped = r"x\n12:00:00 ERROR forged \u001b[31m"
    assert output[9:] == f"ERROR {escaped}\n  ValueError: {escaped}\ndyn and others print on\n"
