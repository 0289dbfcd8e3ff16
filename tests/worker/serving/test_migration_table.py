from baton.worker.serving.migration_table import MigrationTable, OriginalPrompt
from tests.support.disks import filled, skip_unless_can_mount, small_disk

PROMPT = list(range(100))


def test_another_worker_finds_where_the_prompt_ended(tmp_path):
    MigrationTable(tmp_path / "origins").put("a", PROMPT, OriginalPrompt(100, 64, 2**55))
    assert MigrationTable(tmp_path / "origins").get("a", [*PROMPT, 7, 8]) == (100, 64, 2**55)


def test_another_request_or_prompt_finds_nothing(tmp_path):
    migrations = MigrationTable(tmp_path / "origins")
    migrations.put("a", PROMPT, OriginalPrompt(100, 64))
    assert migrations.get("b", PROMPT) is None
    assert migrations.get("a", PROMPT[:50]) is None
    assert migrations.get("a", [*PROMPT[1:], 7, 8]) is None
    migrations.delete("a")
    assert migrations.get("a", PROMPT) is None


def test_a_finished_request_is_found_only_by_what_its_retry_could_be(tmp_path):
    migrations = MigrationTable(tmp_path / "origins")
    migrations.put("a", PROMPT, OriginalPrompt(100, 64), final_length=102)
    found = [migrations.get("a", PROMPT + [7] * count) for count in range(4)]
    assert found == [None, (100, 64, 0), (100, 64, 0), None]


def test_a_full_disk_costs_one_warning_and_no_request(caplog):
    migrations = MigrationTable("/dev/full")
    for request_id in "ab":
        migrations.put(request_id, PROMPT, OriginalPrompt(100, 0))
    assert migrations.get("a", PROMPT) is None
    assert len(caplog.records) == 1


def test_a_disk_that_fills_later_loses_no_record(tmp_path):
    skip_unless_can_mount()
    with small_disk(tmp_path, 256):
        migrations = MigrationTable(tmp_path / "origins")
        with filled(tmp_path):
            migrations.put("a", PROMPT, OriginalPrompt(100, 64))
            assert migrations.get("a", PROMPT) == (100, 64, 0)
