"""An apply from another folder than the one in which the graph was started."""

import pytest

from baton.errors import BatonError
from baton.graph.apply.relative_paths import check_same_files
from tests.support.plans import plan_of


@pytest.mark.parametrize("flag", ["model", "tokenizer", "custom-jinja-template"])
def test_a_path_that_means_another_file_to_the_command_is_refused(tmp_path, monkeypatch, flag):
    started, other, empty = (tmp_path / name for name in ("started", "other", "empty"))
    for folder in started, other, empty:
        folder.mkdir()
    for path in started / "it", other / "it":
        path.write_text("text") if "template" in flag else path.mkdir()
    monkeypatch.chdir(started)
    if flag == "model":
        plan = plan_of("workers: {d: {role: decode}}", model="it")
    else:  # the variable's path is not looked for beside the graph, and neither is `--model`
        environ = {"DYN_CUSTOM_JINJA_TEMPLATE": "it"} if "template" in flag else {}
        args = "" if environ else f"{flag}: it"
        plan = plan_of(f"workers: {{d: {{role: decode, args: {{{args}}}}}}}", environ)
    check_same_files(plan, str(started))
    check_same_files(plan, str(empty))
    with pytest.raises(BatonError, match=f"it is not {other / 'it'}; give the whole path"):
        check_same_files(plan, str(other))
