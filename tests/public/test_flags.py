"""Scripts that use the released commands, flags and variables keep working."""

import collections
import re
import runpy
import sys

import pytest

from tests.support.public import listed, module_settings

FLAGS = collections.defaultdict(list)
for line in listed("commands.txt"):
    command, _, flags = line.partition(" | ")
    FLAGS[command] += re.findall(r"[\w.-]+", flags)


@pytest.mark.filterwarnings("ignore:.* found in sys.modules")
@pytest.mark.parametrize("command", FLAGS)
def test_a_released_command_offers_its_flags_and_their_choices(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*command.split(), "--help"])
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(sys.argv[0], run_name="__main__")
    # The help's own sentences may name a flag that is gone, so only its usage and terms count.
    text = capsys.readouterr().out
    terms = [text.partition("\n\n")[0], *re.findall(r"^  (\S.*?)(?:  |$)", text, re.MULTILINE)]
    offered = re.findall(r"[\w.-]+", " ".join(terms))
    assert [flag for flag in FLAGS[command] if flag not in offered] == []


def given(module, name, value):
    if name.startswith("--"):
        return module_settings(module, [name, value])
    return module_settings(module, environ={name: value})


@pytest.mark.parametrize(
    "line", listed("settings.txt"), ids=lambda line: " ".join(line.split()[:3:2])
)
def test_each_released_name_of_a_setting_sets_it(line):
    module, names, values = line.split(" | ")
    names, values = names.split(), values.split()
    outcomes = [given(module, names[0], value) for value in values]
    assert any(outcome != module_settings(module) for outcome in outcomes)
    for name in names:
        assert [given(module, name, value) for value in values] == outcomes, name
        if values == ["true", "false"] and name.startswith("--"):
            switches = [name, name.replace("--", "--no-", 1)]
            assert [module_settings(module, [switch]) for switch in switches] == outcomes, name
