"""Parses JSON and CSV text into records, each with the line that it starts on.

A fault raises `BadLine`; the caller knows the file's name.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

_GAP = re.compile(r"[\s,]*")


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def folded(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in record.items()}


def json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Yields the values of JSON Lines, of indented objects in a row, or of one array."""
    decoder, start, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    text = text.rstrip()
    if _is_one_array(text):
        start, text = text.index("[") + 1, text[:-1]
    while (start := _after_gap(text, start)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise BadLine(line, f"not valid JSON ({error.msg} at line {error.lineno})") from error
        except RecursionError as error:
            raise BadLine(line, "nested too deeply") from error
        yield line, value


def csv_records(text: str, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields the rows under the first line that names one of `columns`, skipping any title."""
    lines = text.split("\n")
    for above, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().casefold() for cell in cells]
            if any(name in columns for name in header):
                return _rows("\n".join(lines[above + 1 :]), above + 1, header, delimiter)
    raise BadLine(1, f"no header names one of the columns {', '.join(columns)}")


def _rows(
    text: str, above: int, header: list[str], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise BadLine(
                    line, f"more cells than the header; quote text that has {delimiter!r}"
                )
            if any(cells) and [cell.casefold() for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"not valid CSV ({error})") from error


def _is_one_array(text: str) -> bool:
    """Returns whether the text is one array, as opposed to JSON Lines that hold an array each."""
    bracketed = text.lstrip().startswith("[") and text.endswith("]")
    return bracketed and not re.search(r"\][ \t]*\n\s*\[", text)


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start
