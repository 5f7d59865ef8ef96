"""Parses JSON and CSV text into records, each with the line that it starts on.

A fault raises `BadLine`; the caller knows the file's name.
"""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

FENCE = r"(?:```|~~~)[\w-]*"
_GAP = re.compile(rf"(?:[\s,]+|{FENCE})*")
_NO_RECORD = re.compile(
    rf"{FENCE}|((grand |sub)?totals?|sum|summe|gesamt|合计|总计|小计|汇总)[\s:\uff1a\d.,]*"
    r"(\(\d[^()]*\)|(?<=\d )\w+)?",
    re.IGNORECASE,
)


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def folded(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().casefold(): value for key, value in record.items()}


def json_records(pieces: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yields the values of JSON Lines, of indented objects in a row, or of one array.

    It holds only the pieces of the value that it is reading.
    """
    decoder, pieces = json.JSONDecoder(strict=False), iter(pieces)
    text = "".join(itertools.islice(pieces, 2))
    is_array, line, counted = _is_one_array(text), 1, 0
    start, is_whole = text.index("[") + 1 if is_array else 0, False
    while (start := _after_gap(text, start)) < len(text) or not is_whole:
        line, counted = line + text.count("\n", counted, start), start
        if is_array and text.startswith("]", start):
            start, is_array = start + 1, False
            continue
        try:
            value, end = decoder.raw_decode(text, start)
            if end < len(text) or is_whole:  # A number may go on in the next piece.
                start = end
                yield line, value
                continue
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 10
            if is_whole or not is_cut:
                at = line + text.count("\n", start, error.pos)
                raise BadLine(line, f"not valid JSON ({error.msg} at line {at})") from error
        except RecursionError as error:
            raise BadLine(line, "nested too deeply") from error
        # As much again, so that a long value is not parsed anew for each piece.
        parts = [text[start:]]
        while not is_whole and sum(map(len, parts[1:])) <= len(parts[0]):
            is_whole = (piece := next(pieces, None)) is None
            parts.append(piece or "")
        text, start, counted = "".join(parts), 0, 0
    if is_array:
        raise BadLine(line, "not valid JSON (the array has no end)")


def lines_in(pieces: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for line in ended:
            yield "".join([*held, line, "\n"])
            held = []
        held.append(rest)
    yield "".join(held)


def csv_records(lines: Iterator[str], columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Yields the rows under the first line that names one of `columns`, skipping any title."""
    csv.field_size_limit(2**31 - 1)
    for number, line in enumerate(lines, start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().casefold() for cell in cells]
            if any(name in columns for name in header):
                return _rows(lines, number, header, delimiter)
    raise BadLine(1, f"no header names one of the columns {', '.join(columns)}")


def _rows(
    lines: Iterator[str], above: int, header: list[str], delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, has_ended = above + 1, False
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if has_ended and any(cells):
                raise BadLine(line, "text follows the end of the code fence; remove it")
            has_ended = has_ended or bool(re.fullmatch(FENCE, "".join(cells)))
            if any(cells[len(header) :]):
                raise BadLine(
                    line, f"more cells than the header; quote text that has {delimiter!r}"
                )
            if [cell.casefold() for cell in cells] != header and not _holds_no_record(cells):
                yield line, dict(zip(header, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"not valid CSV ({error})") from error


def _holds_no_record(cells: list[str]) -> bool:
    """Returns whether a row is empty, a rule, a code fence, or a total with only its figures."""
    words = [cell for cell in cells if not re.fullmatch(r"[-=:|\s\d.,%]*", cell)]
    if not words:
        return not any(map(str.isdigit, "".join(cells)))
    return len(words) == 1 and bool(_NO_RECORD.fullmatch(words[0]))


def _is_one_array(text: str) -> bool:
    """Returns whether the text starts one array, and not JSON Lines that hold an array each."""
    return text.startswith("[", _after_gap(text, 0)) and not re.search(r"\][ \t]*\n\s*\[", text)


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start
