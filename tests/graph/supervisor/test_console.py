from baton.graph.supervisor.console import LineSplitter


def test_output_may_be_cut_anywhere():
    splitter, data = LineSplitter(), "één\r\n\ntwo\nno end".encode()
    lines = [line for byte in data for line in splitter.feed(bytes([byte]))]
    assert lines + splitter.feed(b"") == ["één", "two", "no end"]


def test_a_progress_bar_does_not_flood_the_log():
    bar = "".join(f"\rLoading: {percent}%|##|" for percent in [*range(101), 100])
    lines = LineSplitter().feed(f"{bar}\nloaded\n".encode())
    assert lines == ["Loading: 0%|##|", "Loading: 100%|##|", "loaded"]


def test_output_with_no_line_end_is_not_kept_for_ever():
    assert LineSplitter().feed(b"x" * 100_000) == ["x" * 100_000]
