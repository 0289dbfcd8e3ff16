"""From the bytes of a stream to the figures of a run, on a clock that the test sets."""

import json

import pytest

from baton.bench.report.outcome import Outcome
from baton.bench.report.summary import LatencyLimits, Run, build_report, caveats, summarize
from baton.bench.report.table import render_table
from baton.bench.serving.stream import StreamError, StreamReader
from baton.bench.workloads.workload import RequestSpec, Segment


def event(text=None, count=None, finish=None, **fields):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    usage = None if count is None else {"prompt_tokens": 10, "completion_tokens": count}
    chunk = {"choices": choices, "usage": usage} | fields
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def read(*pieces):
    """The nth piece comes at n seconds."""
    outcome = Outcome(index=0, due=0, sent=0, ended=len(pieces))
    reader = StreamReader(outcome)
    for second, piece in enumerate(pieces, start=1):
        reader.feed(piece, second)
    reader.close(len(pieces))
    return outcome


def test_a_running_count_tells_how_many_tokens_a_chunk_holds():
    outcome = read(event("", 0), event("", 1), event("abcd", 5), event("", 5, "length"))
    assert outcome.chunks == [(2, 1), (3, 4)]
    assert (outcome.ttft, outcome.itls, outcome.longest_pause) == (2, [0.25] * 4, 1)


@pytest.mark.parametrize(
    "end", [event("c", None, "length") + event(None, 5), event("c", 5, "stop")]
)
def test_without_one_a_chunk_with_text_is_a_token_and_the_report_says_so(end):
    outcome = read(event(""), event("a"), event("b"), end + b"data: [DONE]\n\n")
    assert outcome.chunks == [(2, 1), (3, 1), (4, 1)]
    assert (outcome.generated_tokens, outcome.mean_itl) == (5, 0.5)
    requests = [RequestSpec((Segment("a", 10),), 5)]
    (note,) = caveats(requests, [outcome], summarize(requests, [outcome], LatencyLimits()))
    assert "chunks of unknown size" in note


def test_a_chat_role_is_no_token_but_reasoning_is():
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"}]
    events = [event(choices=[{"delta": delta}]) for delta in deltas]
    assert read(*events, event("", None, "stop")).chunks == [(2, 1), (3, 1)]


def test_a_stream_may_be_cut_anywhere():
    data = (b": ping\n\n" + event("é", 1) + event("b", 3, "length")).replace(b"\n", b"\r\n")
    outcome = read(*(data[n : n + 1] for n in range(len(data) - 4)))
    assert [tokens for _, tokens in outcome.chunks] == [1, 2]


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (event(error={"message": "the worker\x1b died"}), "in mid-stream: the worker died$"),
        (b'data: {"object": "error", "message": "full"}\n\n', "in mid-stream: full$"),
        (b"event: error\ndata: gone\n\n", "in mid-stream: gone$"),
        (b"event: error\n: gone\n\n", "in mid-stream: gone$"),
        (event("", None, "abort"), "the finish reason is 'abort'"),
        (b"data: [DONE]\n\n", "without a finish reason"),
        (b'data: {"choices": [', "not an OpenAI chunk"),
    ],
)
def test_an_answer_that_is_not_whole_is_an_error(end, message):
    with pytest.raises(StreamError, match=message):
        read(event("a"), end)


def outcome_of(index, times, due=0.0, **fields):
    chunks = [(time, 1) for time in times]
    counts = {"input_tokens": 10, "output_tokens": 3, "cached_tokens": 4} | fields
    return Outcome(index=index, due=due, sent=due, ended=times[-1], chunks=chunks, **counts)


CALLS = [
    RequestSpec((Segment("same", 5), Segment(str(n), 5)), 3, group="ab"[n // 2]) for n in range(4)
]
OUTCOMES = [
    outcome_of(0, [0.1, 0.2, 0.3]),
    outcome_of(1, [1.5, 1.6, 1.7], due=1.0),
    outcome_of(2, [1.2, 1.3, 2.0], due=1.0),
    outcome_of(3, [1.01, 1.02], due=1.0, error="broke"),
]


def test_a_summary_counts_only_what_completed():
    summary = summarize(CALLS, OUTCOMES, LatencyLimits())
    assert (summary.completed, summary.failed, summary.errors) == (3, 1, {"broke": 1})
    assert (summary.output_tokens_per_second, summary.requests_per_second) == (4.5, 1.5)
    assert (summary.input_tokens, summary.cached_tokens, summary.reusable_tokens) == (30, 12, 10)
    assert (summary.ttft_ms.p50, summary.ttft_ms.p90) == pytest.approx((200, 440))
    assert (summary.itl_ms.p50, summary.itl_ms.max) == pytest.approx((100, 700))
    assert summary.good_share is None
    groups = [summarize(CALLS, OUTCOMES, LatencyLimits(), name) for name in "ab"]
    assert [group.output_tokens_per_second for group in groups] == [3, 1.5]


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        (LatencyLimits(ttft_ms=600), 3),
        (LatencyLimits(ttft_ms=300), 2),
        (LatencyLimits(itl_ms=450), 3),
        (LatencyLimits(pause_ms=450), 2),
        (LatencyLimits(ttft_ms=300, itl_ms=300), 1),
    ],
)
def test_goodput_needs_every_limit_and_no_failure(limits, good):
    summary = summarize(CALLS, OUTCOMES, limits)
    assert (summary.good_requests_per_second, summary.good_share) == (good / 2, good / 4)


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"output_tokens": None}, "without usage"),
        ({"output_tokens": 2}, "ignore_eos"),
        ({"input_tokens": 11}, "another prompt length"),
        ({"cached_tokens": 8}, "had seen these prompts"),
    ],
)
def test_a_figure_that_would_mislead_gets_a_note(fields, note):
    outcomes = [outcome_of(0, [1, 2, 3], **{"cached_tokens": 0} | fields)]
    assert note in caveats(CALLS, outcomes, summarize(CALLS, outcomes, LatencyLimits()))[0]


def test_the_rate_of_follow_ups_counts_from_the_end_of_the_last_first_turn():
    def report(requests, outcomes):
        return build_report(Run("url", outcomes=outcomes), requests, LatencyLimits())

    turns = [RequestSpec((Segment("a", 10),), 3, after=n) for n in (None, None, 0, 1, 2, 3)]
    outcomes = [outcome_of(n, [0.1, 0.2, end]) for n, end in enumerate([4, 10, 9, 11, 12])]
    outcomes.append(outcome_of(5, [0.1, 14], error="broke"))
    whole = report(turns, outcomes)
    assert whole.summary.follow_ups_per_second == 2 / 4
    assert "Requests/s after first turns 0.500" in " ".join(render_table([whole]).split())
    interrupted = report(turns, [outcomes[0], outcomes[2]])
    assert interrupted.summary.follow_ups_per_second is None
    assert "after first turns" not in render_table([report(CALLS, OUTCOMES)])
