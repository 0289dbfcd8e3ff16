"""The `kernels` package of a newer transformers, beside the one that TensorRT-LLM pins."""

import pytest

from baton.doctor.versions import check_versions


@pytest.mark.parametrize(
    ("kernels", "fixes"), [("0.12.3", []), ("0.19.3", ["pip uninstall kernels"])]
)
def test_only_a_release_that_does_not_fit_is_reported(tmp_path, monkeypatch, kernels, fixes):
    needs = 'Requires-Dist: kernels<0.13,>=0.12.0; extra == "kernels"\n' * 2
    for name, version, rest in [("transformers", "5.5.4", needs), ("kernels", kernels, "")]:
        folder = tmp_path / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{rest}")
    monkeypatch.syspath_prepend(tmp_path)
    _, *findings = check_versions([])
    assert [finding.fix for finding in findings] == fixes
