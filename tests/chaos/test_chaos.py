"""A short round of the chaos script, with each kind of fault on each role."""

from tests.chaos.run import describe, run_chaos
from tests.support.graphs import LETTERS
from tests.support.slow_tokens import SLOW


def test_no_answer_fails_hangs_or_differs(tmp_path, tiny_model):
    report = run_chaos(
        tmp_path, tiny_model, requests=100, faults=6, clients=4, args=SLOW, extra=LETTERS
    )
    print(*describe(report), sep="\n")
    assert report.problems == []
    assert len({(kind, role) for kind, role, _ in report.faults}) == 6
    assert report.counts["answered"] >= 100 and report.counts["dropped"] > 0
