"""Writes the few pieces of Markdown that the generated pages need."""

from collections.abc import Iterable, Mapping


def codes(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (header, ("---",) * len(header), *rows)
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def sections(texts: Mapping[str, str], level: int = 2) -> str:
    return "".join(f"\n{'#' * level} {name}\n\n{text.strip()}\n" for name, text in texts.items())


def sentence(text: str) -> str:
    """A phrase of `--help`, with a capital and a full stop."""
    text = " ".join(text.split())
    return text and text[0].upper() + text[1:].removesuffix(".") + "."
