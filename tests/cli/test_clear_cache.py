import os
from argparse import Namespace

import pytest

from baton.cli import clear_cache
from baton.errors import BatonError
from baton.runtime.members import Membership
from baton.runtime.state import StateDir


@pytest.mark.parametrize(("recorded", "shown"), [("ready", "frozen"), ("unlisted", "unlisted")])
def test_a_worker_whose_cache_cannot_be_cleared_now_is_named(tmp_path, recorded, shown):
    Membership(StateDir(tmp_path), "decode").update(name="it", state=recorded)
    (record,) = tmp_path.glob("members/*.json")
    os.utime(record, (0, 0))  # its last heartbeat
    with pytest.raises(BatonError, match=f"it is {shown}"):
        clear_cache.run(Namespace(state_dir=tmp_path, names=[]))
