"""Text as people save it, and as a terminal may safely show it."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ascend_spec.tools import ToolError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: Path) -> str:
    """The file's text with "\\n" for every line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror}.") from error
    if data.startswith(bytes(4)):  # A log that was rotated by truncation starts with a hole.
        data = data.lstrip(b"\0")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ToolError(
            f"{path}, line {line}: unknown encoding. Save the file as UTF-8."
        ) from error
    # Files that were joined keep a byte-order mark at the start of each part.
    text = re.sub("^\ufeff+", "", re.sub("\r+\n|\r", "\n", text), flags=re.MULTILINE)
    if "\0" in text:
        raise ToolError(f"{path} is not a text file. Save it as UTF-8 text.")
    if not text.strip():
        raise ToolError(f"{path} is empty.")
    return text


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    if data.count(0) > len(data) // 8:
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    as_utf8 = data.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd")
    if damaged <= sum(not character.isascii() for character in as_utf8) // 4:
        return "utf-8"
    # Both bytes of a common Chinese character are high; Western accents mostly stand alone.
    runs = re.findall(rb"[\x80-\xff]+", data)
    alone = sum(len(run) == 1 for run in runs)
    return "cp1252" if alone > sum(map(len, runs)) / 3 else "gb18030"


def printable(text: str) -> str:
    """Control characters become their escapes, so that no input can steer a terminal."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character)[0] == "C" else character
        for character in text
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, column: int) -> str:
        fill = " " * (widths[column] - _width(cell))
        return fill + cell if column else cell + fill

    return "\n".join("  ".join(map(pad, row, range(len(row)))).rstrip() for row in cells)


def _width(text: str) -> int:
    visible = (character for character in text if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in visible)
