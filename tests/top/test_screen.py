import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from baton.runtime.members import Member
from baton.top.history import History
from baton.top.scrape import Scrape
from baton.top.screen import bar_cells, frame

DECODE = Member("decode-0", "decode", 7, "ready", 1, "http://127.0.0.1:1/metrics")
IDLE = 'baton_requests{state="running"} 0\nbaton_kv_blocks{state="free"} 10\n'


def shown(*texts, members=(DECODE,), width=120, apart=1, ascii_only=False):
    """The frame after one scrape of each text."""
    history = History()
    for number, text in enumerate(texts):
        scrape = None if text is None else Scrape.parse(text, number * apart)
        processes = history.add(members, [scrape] * len(members))
    console = Console(file=io.StringIO(), width=width)
    console.print(frame(processes, width, ascii_only))
    return console.file.getvalue()


def pulls(count, seconds, num_bytes):
    return IDLE + (
        f"baton_kv_transfer_seconds_count {count}\nbaton_kv_transfer_seconds_sum {seconds}\n"
        f"baton_kv_transfer_bytes_total {num_bytes}\n"
    )


def test_rates_come_from_the_growth_between_scrapes():
    first = pulls(1, 0.01, 1e6) + "baton_generated_tokens_total 1000\n"
    second = pulls(2, 0.02, 85e6) + "baton_generated_tokens_total 1246\n"
    row = next(line for line in shown(first, second, apart=2).split("\n") if "decode-0" in line)
    assert row.split()[7:11] == ["0", "123", "42", "MB/s"]


def test_the_acceptance_rate_is_shown_where_a_worker_drafts():
    drafts = 'baton_speculative_tokens_total{outcome="%s"} %d\n'
    screen = shown(IDLE + drafts % ("accepted", 30) + drafts % ("rejected", 10))
    row = next(line for line in screen.split("\n") if "decode-0" in line)
    assert "75%" in row and "DRAFTS: " in screen
    assert "DRAFTS" not in shown(IDLE)


def host_cache(loaded):
    return IDLE + (
        'baton_kv_host_cache_blocks{state="free"} 60\n'
        'baton_kv_host_cache_blocks{state="cached"} 40\n'
        'baton_kv_host_blocks_total{direction="stored"} 900\n'
        f'baton_kv_host_blocks_total{{direction="loaded"}} {loaded}\n'
    )


def test_the_host_cache_is_shown_where_a_worker_has_one():
    screen = shown(host_cache(100), host_cache(350), apart=2)
    row = next(line for line in screen.split("\n") if "decode-0" in line)
    assert row.split()[7:9] == ["40%", "125"]
    assert "HOST: " in screen and "LOAD/S: " in screen
    narrow = shown(host_cache(100), width=80)
    assert "40%" in narrow and "LOAD/S" not in narrow
    assert "HOST" not in shown(IDLE) and "LOAD/S" not in shown(IDLE)


@pytest.mark.parametrize("width", [80, 110, 120])
def test_the_optional_columns_cut_off_no_other(width):
    screen = shown(
        host_cache(1) + 'baton_speculative_tokens_total{outcome="accepted"} 3\n', width=width
    )
    assert {"decode-0", "REQUESTS", "HOST", "DRAFTS", "TRANSFER"} <= set(screen.split())


def test_a_restarted_worker_starts_afresh():
    history = History()
    history.add([DECODE], [Scrape.parse("baton_generated_tokens_total 900\n", 0)])
    restarted = Member("decode-0", "decode", 8, "ready")
    (process,) = history.add([restarted], [Scrape.parse("baton_generated_tokens_total 5\n", 1)])
    assert process.recent.rate("baton_generated_tokens_total") == 0


def test_recomputed_handoffs_are_flagged_for_a_minute():
    text = IDLE + "".join(
        f'baton_kv_transfers_total{{outcome="{outcome}"}} {count}\n'
        for outcome, count in (("ok", 7), ("recomputed", 3))
    )
    assert "decode-0: 3 of 10 handoffs were recomputed" in shown(text)
    assert "recomputed" in shown(IDLE, IDLE, IDLE, text, text, apart=40)
    assert "recomputed" not in shown(IDLE, text, text, text, apart=40)


@pytest.mark.parametrize(
    ("seconds", "num_bytes", "slow"),
    [(0.5, 50e6, True), (0.002, 50e3, False), (0.5, 5e9, False), (0.5, 0, False)],
    ids=["slow", "small", "large", "size-unknown"],
)
def test_a_slow_transport_is_flagged(seconds, num_bytes, slow):
    text = shown(pulls(1, seconds, num_bytes))
    assert ("slow transport: a pull takes 500 ms, at 100 MB/s" in text) == slow
    assert ("slow" in text) == slow


def test_processes_that_are_missing_or_silent_are_named():
    text = shown(None, members=(Member("[red]p", "prefill", None, "restarting"), DECODE))
    for words in ("No frontend", "No prefill worker is ready", "decode-0: its metrics", "[red]p"):
        assert words in text


def test_a_narrow_ascii_terminal_loses_nothing():
    text = shown(IDLE, pulls(1, 0.01, 999e6), width=80, ascii_only=True)
    assert text.isascii()
    assert "999 MB/s" in text


@pytest.mark.parametrize(("share", "expected"), [(0.25, 0.5), (0.7, 2), (0.99, 3)])
def test_percentiles(share, expected):
    buckets = {"0": 0, "1": 50, "3": 90, "+Inf": 100}
    text = "".join(f'baton_x_bucket{{le="{le}"}} {count}\n' for le, count in buckets.items())
    assert Scrape.parse(text, 0).quantile("baton_x", share) == pytest.approx(expected)
    assert Scrape().quantile("baton_x", share) is None


@settings(derandomize=True)
@given(st.lists(st.integers(0, 10**6), min_size=4, max_size=4).filter(any), st.integers(7, 30))
def test_a_bar_fills_its_width_and_hides_no_state(counts, width):
    blocks = dict(zip("abcd", counts, strict=True))
    cells = bar_cells(blocks, width)
    assert sum(cells.values()) == width
    assert {state for state, count in cells.items() if count > 0} == {
        s for s in blocks if blocks[s]
    }


@pytest.mark.parametrize(("path", "is_slow"), [("direct", False), ("staged", True)])
def test_the_transport_is_named_and_a_staged_one_is_flagged(path, is_slow):
    text = shown(IDLE + f'baton_kv_transport{{transport="tcp/lo",path="{path}"}} 1\n')
    assert "Handoffs use tcp/lo: decode-0" in text
    assert ("decode-0: slow transport: over tcp/lo" in text) == is_slow


def test_several_models_are_kept_apart():
    def worker(name, role, model, state="ready"):
        text = f'baton_requests{{model="{model}",state="running"}} 0\n'
        member = Member(name, role, 1, state, group=name[0], model=model)
        return member, Scrape.parse(text, 0) if state == "ready" else None

    answered = 'dynamo_frontend_requests_total{model="%s",status="success"} %d\n'
    traffic = Scrape.parse(answered % ("Big", 3) + answered % ("small", 40), 0)
    others = [
        (Member("frontend", "frontend", 1, "ready"), traffic),
        worker("a-0", "decode", "Big"),
        worker("b-0", "prefill", "small"),
        worker("b-1", "prefill", "third", "starting"),  # an apply gives its group another model
        worker("hand-0", "decode", None, "starting"),
    ]
    history, console = History(), Console(file=io.StringIO(), width=80)
    others.append(worker("c-0", "prefill", "Big", "restarting"))
    processes = history.add(*zip(*others, strict=True))
    console.print(frame(processes, 80))
    head, big, small, third, unplaced = console.file.getvalue().split("\nWorkers ")
    counts = re.findall(r"^(\w+) .* (\d+) answered", head, re.M)
    assert counts == [("Big", "3"), ("small", "40"), ("third", "0")]
    assert re.findall(r"No prefill worker of (.*) is ready", head) == ["Big", "third"]
    assert big.startswith("of Big") and small.startswith("of small")
    names = [re.findall(r"^\w+-\d", table, re.M) for table in (big, small, third, unplaced)]
    assert names == [["a-0", "c-0"], ["b-0"], ["b-1"], ["hand-0"]]
