"""What `--version` prints."""

from importlib import metadata


def version_text() -> str:
    try:
        return f"Baton {metadata.version('baton-llm')}"
    except metadata.PackageNotFoundError:
        return "Baton from a source folder"
