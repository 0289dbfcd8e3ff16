"""The flags of `baton up` that an apply keeps."""

import pytest

from baton.errors import BatonError
from baton.graph.apply.source import read_source, source_of, write_source
from baton.graph.spec.loader import read_graph
from baton.runtime.state import StateDir

TEXT = "model: first\nworkers: {d: {role: decode}}\n"


def started_with(folder, *sets):
    path, state_dir = folder / "graph.yaml", StateDir(folder / "state")
    path.write_text(TEXT)
    write_source(state_dir, source_of(read_graph(path, {}, sets), sets, None))
    return path, read_source(state_dir)


def test_a_flag_is_kept_until_it_is_given_again_or_its_key_is_edited(tmp_path):
    path, source = started_with(tmp_path, "model=given", "frontend.port=9000")
    assert source.kept_overrides(path, []) == {"model": "given", "frontend.port": "9000"}
    assert source.kept_overrides(path, ["model=again"]) == {"frontend.port": "9000"}
    assert not source.has_changed()
    path.write_text(TEXT.replace("first", "second"))
    assert source.kept_overrides(path, []) == {"frontend.port": "9000"}
    assert source.has_changed()


def test_a_secret_is_not_stored_and_must_be_given_again(tmp_path):
    path, source = started_with(tmp_path, "env.HF_TOKEN=hf-private")
    assert "hf-private" not in repr(source)
    with pytest.raises(BatonError, match=r"--set env\.HF_TOKEN; give it again"):
        source.kept_overrides(path, [])


@pytest.mark.parametrize(
    ("flag", "edited"),
    [
        ("workers.d.replicas=2", "{renamed: {role: decode}}"),
        ("workers.d.args.max-batch-size=8", "{d: {role: decode, args: {max-num-seqs: 16}}}"),
        ("workers.d.args.trtllm.max_batch_size=8", "{d: {args: {trtllm.max_batch_size: 16}}}"),
    ],
)
def test_a_flag_ends_with_its_group_or_when_its_key_is_written_another_way(tmp_path, flag, edited):
    path, source = started_with(tmp_path, flag)
    path.write_text("model: first\nworkers: {d: {role: decode, args: {dtype: float32}}}\n")
    assert list(source.kept_overrides(path, [])) == [flag.partition("=")[0]]
    path.write_text(f"model: first\nworkers: {edited}\n")
    assert source.kept_overrides(path, []) == {}
