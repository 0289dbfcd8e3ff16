import threading

from baton.engines.trtllm import polling


def test_a_call_that_stalls_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(polling, "STALL_SECONDS", 0)
    asked, stopping = threading.Event(), threading.Event()
    poller = polling.Poller("KV events", lambda: asked.set() or (stopping.wait() and []), print, 1)
    poller.warn_if_stalled()
    assert caplog.text == ""
    poller.start(bool, stopping, print)
    assert asked.wait(20)
    poller.warn_if_stalled()
    poller.warn_if_stalled()
    stopping.set()
    assert caplog.text.count("has not answered a call for its KV events") == 1
