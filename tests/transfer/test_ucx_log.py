import mmap
import os
from pathlib import Path
from types import SimpleNamespace

from baton.transfer import ucx_log

WARNING = "[1.5] [host:7:0] tcp_ep.c:1 UCX ERROR the peer has gone"


def test_lines_are_passed_on_once_and_their_memory_is_freed(monkeypatch, caplog):
    for name in ucx_log._USERS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ucx_log, "_library_path", lambda: None)
    log = ucx_log.UcxLog()
    with log.capturing():
        path = Path(os.environ["UCX_LOG_FILE"])
    log._library = SimpleNamespace(ucs_log_flush=lambda: None)
    with path.open("w") as file:
        for _ in range(3):
            file.write(f"{WARNING}\n" * 200)
            file.flush()
            log.read_on()
    assert caplog.messages == [WARNING] * 600
    assert len(path.read_bytes().lstrip(b"\0")) < mmap.PAGESIZE
