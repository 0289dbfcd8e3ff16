import json

import pytest

from baton.bench.workloads.trace import Replay
from baton.bench.workloads.workload import reusable_tokens
from baton.errors import BatonError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
TIMES = ("2024-03-14 09:59:59.2500000", "2024-03-14 10:00:01.7500000")
CSV = f"{HEADER}\n{TIMES[0]},1200,30\n{TIMES[1]},80,1000\n"
ROWS = [
    {"timestamp": 500, "input_length": 1200, "output_length": 30, "hash_ids": [7, 8, 9]},
    {"timestamp": 3000, "input_length": 80, "output_length": 1000, "hash_ids": [7]},
]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
EXPECTED = [(0, 1200, 30), (2.5, 80, 1000)]


def with_times(first, second):
    return CSV.replace(TIMES[0], first).replace(TIMES[1], second)


@pytest.fixture
def replay(tmp_path):
    def requests(content, **settings):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Replay(trace=path, **settings).sample(0)

    return requests


def shape(requests):
    return [
        (round(request.arrival, 3), request.input_tokens, request.output_tokens)
        for request in requests
    ]


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r"),
        CSV.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
        "Requêtes\n\n".encode("cp1252") + CSV.replace("\n", "\n,,\n\n").encode(),
        CSV.replace(HEADER, '"Timestamp", context_tokens , Generated Tokens'),
        CSV.replace("1200", '"1,200"').replace("30", "30.0"),
        f"n,GeneratedTokens,ContextTokens,TIMESTAMP\n1,1000,80,{TIMES[1]}\n2,30,1200,{TIMES[0]}",
        f"```csv\n{CSV}{HEADER}\n```\n",
        with_times("2024-03-14T09:59:59.25Z", "2024-03-14T12:00:01.75+02:00"),
        with_times("3/4/2024 11:59:59.25 AM", "3/4/2024 12:00:01.75 PM"),
        with_times("31.03.24 23:59:59.25", "01.04.24 00:00:01.75"),
        with_times("14 Mar 2024 09:59:59.25 UTC", "2024/03/14 10:00:01.75"),
        with_times("1710410399.25", "1710410401.75"),
        with_times("1710410399250", "1710410401750"),
        JSONL,
        JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        JSONL.replace("1200", '"1200"').replace("timestamp", "Timestamp"),
        json.dumps(ROWS, indent=2),
        f"```json\n{JSONL}```",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(replay, content):
    assert shape(replay(content)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        (b"\x1f\x8b\x08\0", "is not text"),
        ("a,b\n1,2", ":1: expected JSON objects"),
        (CSV.replace("80", "n/a"), ":3: expected 0 to 10,000,000 tokens, got 'n/a'"),
        (CSV.replace("80", "-80"), ":3: expected 0 to"),
        (CSV.replace("80", "8.5"), ":3: expected 0 to"),
        (CSV.replace(",30", ","), ":2: this row has no GeneratedTokens"),
        (CSV.replace("1200", "1,200"), ":2: 4 values, but the header has 3"),
        (f"{HEADER}\n{TIMES[0]},80.000,30.000", ":2: '80.000' could be read two ways"),
        (with_times("1/2/2024 10:00", "1/3/2024 10:00"), ":2: .* the day or the month"),
        (with_times("59:59.2", "00:01.7"), ":2: expected a date and a time"),
        (with_times("2024-03-14", "2024-03-14"), ":2: expected a date and a time"),
        (with_times("0", "2.5"), ":2: the time 0 has no unit; give --time-unit"),
        (JSONL + '\n{"timestamp": 4', ":4: not valid JSON"),
        (JSONL + "5", ":3: expected a JSON object"),
        (JSONL.replace("[7]", "[null]"), ":2: hash_ids must be"),
        (JSONL.replace("[7]", "[1, 2, 3]"), ":2: 3 hash ids are too many .* --hash-tokens"),
    ],
)
def test_what_is_wrong_or_unclear_is_refused_with_its_line(replay, content, message):
    with pytest.raises(BatonError, match=message):
        replay(content)


def test_a_unit_makes_bare_numbers_readable(replay):
    assert shape(replay(with_times("10", "12.5"), time_unit="s")) == EXPECTED


def test_times_and_lengths_scale(replay):
    requests = replay(CSV, time_scale=2, length_scale=0.01)
    assert shape(requests) == [(0, 12, 1), (5, 1, 10)]
    requests = replay(CSV, output_scale=0.5, max_input_tokens=100, requests=1)
    assert shape(requests) == [(0, 100, 15)]


@pytest.mark.parametrize(("scale", "expected"), [(1, [0, 1024, 512, 0]), (0.1, [0, 102, 51, 0])])
def test_hash_ids_give_shared_prefixes_at_any_scale(replay, scale, expected):
    rows = [
        {"timestamp": 0, "input_length": 1300, "output_length": 1, "hash_ids": ids}
        for ids in ([1, 2, 3], [1, 2, 4], [1, 5, 6], [])
    ]
    assert reusable_tokens(replay(json.dumps(rows), length_scale=scale)) == expected
