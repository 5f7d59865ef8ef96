"""Formats text so that a terminal can safely show it."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Returns the text with control characters escaped, so that no input can steer a terminal."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character)[0] == "C" else character
        for character in text
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Formats rows as a table, with the first column aligned left and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, column: int) -> str:
        fill = " " * (widths[column] - _width(cell))
        return fill + cell if column else cell + fill

    return "\n".join("  ".join(map(pad, row, range(len(row)))).rstrip() for row in cells)


def _width(text: str) -> int:
    visible = (character for character in text if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in visible)
