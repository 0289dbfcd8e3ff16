"""Compares the installed packages with those that Baton asks for."""

import platform
import tomllib
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from baton.doctor.findings import Finding, failure, ok, warning
from baton.doctor.libraries import Libraries

_TOPIC = "versions"
_SHOWN = ("baton-llm", "ai-dynamo-runtime", "nixl", "torch", "transformers")
_PACKAGES = {"dynamo._core": "ai-dynamo-runtime"}  # where the module has another name


def check_versions(wanted: Sequence[str]) -> Iterator[Finding]:
    present = [f"{name} {version}" for name in _SHOWN if (version := installed(name))]
    yield ok(_TOPIC, ", ".join([f"Python {platform.python_version()}", *present]))
    for needed in map(Requirement, wanted):
        if needed.marker is not None and not needed.marker.evaluate({"extra": ""}):
            continue
        fix = f"pip install '{needed.name}{needed.specifier}'"
        if (version := installed(needed.name)) is None:
            yield failure(_TOPIC, f"{needed.name} is not installed", fix)
        elif not needed.specifier.contains(version, prereleases=True):
            text = f"{needed.name} is {version}, and Baton needs {needed.specifier}"
            yield failure(_TOPIC, text, fix)
    yield from _check_kernels()


def _check_kernels() -> Iterator[Finding]:
    """pip leaves `kernels` behind when TensorRT-LLM's pin replaces a newer transformers."""
    if (version := installed("kernels")) is None or installed("transformers") is None:
        return
    for needed in map(Requirement, metadata.requires("transformers") or []):
        if needed.name == "kernels" and not needed.specifier.contains(version, prereleases=True):
            text = (
                f"kernels is {version}, and transformers may load no model beside it, "
                f"since it expects {needed.specifier}"
            )
            yield warning(_TOPIC, text, "pip uninstall kernels")
            return


def check_imports(libraries: Libraries) -> Iterator[Finding]:
    for module, problem in libraries.problems.items():
        package = _PACKAGES.get(module, module)
        pinned = f"{package}=={version}" if (version := installed(package)) else package
        fix = f"pip install --force-reinstall '{pinned}'"
        yield failure(_TOPIC, f"{module} does not import ({problem})", fix)


def requirements() -> list[str]:
    try:
        return metadata.requires("baton-llm") or []
    except metadata.PackageNotFoundError:  # run from a checkout, by PYTHONPATH
        project = Path(__file__).resolve().parents[3] / "pyproject.toml"
        if not project.is_file():
            return []
        return list(tomllib.loads(project.read_text())["project"]["dependencies"])


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
