"""A short round of the chaos script, with each kind of fault once."""

import pytest

from tests.chaos.run import KINDS, describe, run_chaos
from tests.support.disks import can_mount
from tests.support.graphs import LETTERS
from tests.support.slow_tokens import SLOW


@pytest.mark.timeout(600)
def test_no_answer_fails_hangs_or_differs(tmp_path, tiny_model):
    faults = len(KINDS) if can_mount() else len(KINDS) - 1
    # The pause outlasts the 10 s for which discovery keeps a silent worker.
    report = run_chaos(
        tmp_path, tiny_model, 100, faults, pause_seconds=12, args=SLOW, extra=LETTERS
    )
    print(*describe(report), sep="\n")
    assert report.problems == []
    assert len({(kind, role) for kind, role, _ in report.faults}) == faults
    assert report.counts["answered"] >= 100 and report.counts["dropped"] > 0


def test_nor_does_one_when_a_rank_is_killed(tmp_path, tiny_model):
    kinds = [("kill_rank", "prefill"), ("kill_rank", "decode")]
    report = run_chaos(tmp_path, tiny_model, 20, 2, args=SLOW, extra=LETTERS, ranks=2, kinds=kinds)
    print(*describe(report), sep="\n")
    assert report.problems == [] and len(report.faults) == 2
    assert (tmp_path / "graph.log").read_text().count("rank 1 ended with signal SIGKILL") >= 2
