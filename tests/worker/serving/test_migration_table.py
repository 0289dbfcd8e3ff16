from baton.worker.serving.migration_table import Origin, Origins
from tests.support.disks import filled, skip_unless_can_mount, small_disk

PROMPT = list(range(100))


def test_another_worker_finds_where_the_prompt_ended(tmp_path):
    Origins(tmp_path / "origins").note("a", PROMPT, Origin(100, 64, 2**55))
    assert Origins(tmp_path / "origins").recall("a", [*PROMPT, 7, 8]) == (100, 64, 2**55)


def test_another_request_or_prompt_finds_nothing(tmp_path):
    origins = Origins(tmp_path / "origins")
    origins.note("a", PROMPT, Origin(100, 64))
    assert origins.recall("b", PROMPT) is None
    assert origins.recall("a", PROMPT[:50]) is None
    assert origins.recall("a", [*PROMPT[1:], 7, 8]) is None
    origins.forget("a")
    assert origins.recall("a", PROMPT) is None


def test_a_full_disk_costs_one_warning_and_no_request(caplog):
    origins = Origins("/dev/full")
    for request_id in "ab":
        origins.note(request_id, PROMPT, Origin(100, 0))
    assert origins.recall("a", PROMPT) is None
    assert len(caplog.records) == 1


def test_a_disk_that_fills_later_loses_no_record(tmp_path):
    skip_unless_can_mount()
    with small_disk(tmp_path, 256):
        origins = Origins(tmp_path / "origins")
        with filled(tmp_path):
            origins.note("a", PROMPT, Origin(100, 64))
            assert origins.recall("a", PROMPT) == (100, 64, 0)
