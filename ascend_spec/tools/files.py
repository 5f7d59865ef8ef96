"""Reads files as people save them. A name may end in .gz, and "-" is standard input."""

import codecs
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ascend_spec.tools import ToolError

# Without such a list, short texts are taken for rare encodings.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LONGEST_LINE, _LARGEST_TEXT = 1 << 20, 1 << 30
_LARGEST_AT_ONCE = 16 << 20  # A larger file is streamed, so its encoding cannot be told from all.


def read_text(path: Path) -> str:
    with text_pieces(path, None) as (pieces, _):
        return "".join(pieces)


@contextmanager
def text_pieces(path: Path, encoding: str | None) -> Iterator[tuple[Iterator[str], str]]:
    """Yields the file's text in pieces, with "\\n" for every line ending, and its encoding."""
    with _opened(path) as stream:
        if str(path) != "-" and path.stat().st_size > _LARGEST_TEXT:
            raise _too_large(path)
        start = stream.read(_LARGEST_AT_ONCE)
        encoding = encoding or ("utf-8" if stream.peek(1) else _encoding_of(start))
        rest = iter(lambda: stream.read(_LONGEST_LINE), b"")
        yield _as_text(path, itertools.chain([start], rest), encoding), encoding


def decoded(path: Path, data: bytes, encoding: str | None) -> str:
    return "".join(_as_text(path, [data], encoding or _encoding_of(data)))


def _encoding_of(data: bytes) -> str:
    found = from_bytes(data, cp_isolation=_ENCODINGS).best()
    return found.encoding if found else "utf-8"


def _as_text(path: Path, chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    size, held, is_empty = 0, "", True
    try:
        for piece in codecs.iterdecode(chunks, encoding):
            # A pipe or a packed file does not tell its size.
            if (size := size + len(piece)) > _LARGEST_TEXT:
                raise _too_large(path)
            if "\0" in piece:
                raise ToolError(f"{path} is not a text file. Save it as UTF-8 text.")
            whole = (text := held + piece).rstrip("\r")  # Its "\n" may come in the next piece.
            held, is_empty = text[len(whole) :], is_empty and not whole.strip("\ufeff").strip()
            # Files that were joined keep a byte-order mark at the start of each part.
            yield re.sub("(?m)^\ufeff+", "", re.sub("\r\r?\n|\r", "\n", whole))
    except (UnicodeError, LookupError) as error:
        advice = "Name its encoding, as in --encoding big5"
        raise ToolError(f"{path} cannot be read as {encoding}: {error}. {advice}.") from error
    if is_empty:
        raise ToolError(f"{path} is empty.")


def _too_large(path: Path) -> ToolError:
    return ToolError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")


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
