import re

from baton.bench.engine import main

SMALL = ["--batch", "1", "4", "--steps", "4", "--prompts", "2", "--prompt-tokens", "20", "90"]


def test_it_reports_each_figure(tiny_model, capsys):
    assert main(["--model", tiny_model, "--context", "50", *SMALL]) == 0
    output = capsys.readouterr().out
    assert len(re.findall(r"decode step, context 50, batch [14], .*: [\d.]+ ms", output)) == 4
    assert len(re.findall(r"prefill, 2 prompts of 20 to 90, .*: [\d,]+ tokens/s", output)) == 2


def test_a_context_that_does_not_fit_is_an_error(tiny_model, capsys):
    assert main(["--model", tiny_model, "--context", "5000", *SMALL]) == 1
    assert "the context holds 2048 tokens" in capsys.readouterr().err
