"""Reads files as people save them. A name may end in .gz, and "-" is standard input."""

import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ascend_spec.tools import ToolError

# Without such a list, short texts are taken for rare encodings.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LONGEST_LINE, _LARGEST_TEXT = 1 << 20, 1 << 30


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    with _opened(path) as stream:
        is_too_large = str(path) != "-" and path.stat().st_size > _LARGEST_TEXT
        # In pieces, since a pipe or a packed file does not tell its size.
        pieces = iter(lambda: stream.read(_LONGEST_LINE), b"")
        most = 0 if is_too_large else _LARGEST_TEXT // _LONGEST_LINE
        data = list(itertools.islice(pieces, most))
        if is_too_large or stream.read(1):
            raise ToolError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
    whole = b"".join(data)
    data.clear()
    return decoded(path, whole, encoding)


def decoded(path: Path, data: bytes, encoding: str | None) -> tuple[str, str]:
    """Returns the file's text with "\\n" for every line ending, and its encoding."""
    found = None if encoding else from_bytes(data, cp_isolation=_ENCODINGS).best()
    encoding = found.encoding if found else encoding or "utf-8"
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        advice = "Name its encoding, as in --encoding big5"
        raise ToolError(f"{path} cannot be read as {encoding}: {error}. {advice}.") from error
    # Files that were joined keep a byte-order mark at the start of each part.
    text = re.sub("^\ufeff+", "", re.sub("\r\r?\n|\r", "\n", text), flags=re.MULTILINE)
    if "\0" in text:
        raise ToolError(f"{path} is not a text file. Save it as UTF-8 text.")
    if not text.strip():
        raise ToolError(f"{path} is empty.")
    return text, encoding


def read_lines(path: Path) -> Iterator[bytes]:
    """Yields the lines of a file of any size, with their endings, and very long ones in pieces."""
    with _opened(path) as stream:
        text = io.TextIOWrapper(stream, "latin-1", newline="")  # It also ends a line at "\r".
        while line := text.readline(_LONGEST_LINE):
            yield line.encode("latin-1")


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as stream:
            if stream.peek(2).startswith(b"\x1f\x8b"):
                unpacked: Any = gzip.GzipFile(fileobj=stream)
                yield io.BufferedReader(unpacked)
            else:
                yield stream
    except (OSError, EOFError, zlib.error) as error:
        raise ToolError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
