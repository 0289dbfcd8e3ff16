import pytest

from baton.contract import Sampling, StartError
from baton.engines.logits_processors import ProcessorInfo, build_processors, resolve_factories


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("json", "must have the form package.module:factory"),
        ("no_such_module:factory", "No module named 'no_such_module'"),
        ("json:no_such_factory", "has no attribute 'no_such_factory'"),
        ("math:pi", "its type is float"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(StartError, match=cause) as refusal:
        resolve_factories([name])
    assert name in str(refusal.value)


def test_factories_apply_in_order_and_may_decline(tmp_path, monkeypatch):
    (tmp_path / "steering.py").write_text(
        "always = lambda info: min\n"
        "second_choice = lambda info: max if info.choice == 1 else None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    factories = resolve_factories(["steering:second_choice", "steering:always"])
    assert build_processors(factories, ProcessorInfo("m", Sampling(), choice=0)) == (min,)
    assert build_processors(factories, ProcessorInfo("m", Sampling(), choice=1)) == (max, min)
