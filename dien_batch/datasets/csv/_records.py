"""Splitting text into records. Arrow splits plain lines, and Python's `csv` those with quotes."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_BLOCK, _LONGEST = 1 << 20, 1 << 21  # characters: read at a time, and at most in a line or value
_STAND_IN = "\x1f"  # replaces a separator of several characters, which `csv` does not take


@dataclass(frozen=True)
class Records:
    """Consecutive records of one file."""

    cells: pa.ListArray
    """[records] lists of text."""
    lines: np.ndarray
    """[records + 1] The number of each record's first line, and of the line after the last."""


@contextmanager
def open_text(file: Path, encoding: str, setting: str = "--encoding") -> Iterator[TextIO]:
    """Decompress and decode a file. `setting` tells the user where to name another encoding."""
    try:
        with file.open("rb") as stream:
            yield io.TextIOWrapper(
                pa.input_stream(stream, _CODECS.get(file.suffix.lower())), encoding
            )
    except (UnicodeError, LookupError) as error:
        raise DienError(
            f"Cannot read {file} as text: {error}. Save it as a CSV in UTF-8, or name its "
            f"encoding, such as cp1252 or utf-16, with {setting}."
        ) from error
    except OSError as error:
        raise DienError(f"Cannot read {file}: {error}. Is it whole, and readable?") from error


def read_block(source: TextIO, file: Path) -> str:
    """The next block of text, which ends where a line does."""
    block, rest = source.read(_BLOCK), source.readline(_LONGEST)
    if len(rest) == _LONGEST:
        raise DienError(f"A line of {file} has over {_LONGEST:,} characters. Is it a CSV?")
    return block + rest


def read_records(
    block: str,
    source: TextIO,
    file: Path,
    separator: str,
    quote: str = '"',
    escape: str = "",
    line: int = 1,
    strict: bool = True,
) -> Iterator[Records]:
    """The records of `block`, which starts at line number `line`, then of the rest of `source`.

    With `strict`, spaces may precede an opening quote, and nothing may follow a closing one.
    """
    if set(separator) & set(f"{quote}{escape}\r\n"):
        raise DienError(
            f"{separator!r} is a quote, an escape or a line end. Give another --separator."
        )
    delimiter = separator if len(separator) == 1 else _STAND_IN

    def prepared(text: str) -> str:
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").replace(separator, delimiter)
        if not escape:
            return text
        # `csv` would drop the escape before any character, as in \N or C:\shop.
        mark, special = re.escape(escape), re.escape(f"{escape}{quote}{delimiter}\n")
        return re.sub(f"({mark})([{special}])|({mark})", r"\1\2\3\3", text)

    csv.field_size_limit(_LONGEST)
    while block:
        block = prepared(block).removesuffix("\n")
        if not any(mark in block for mark in quote + escape):
            cells = pc.split_pattern(pc.split_pattern([block], "\n").flatten(), delimiter)
            spans = np.ones(len(cells), int)
        else:
            reader = csv.reader(
                chain(io.StringIO(block + "\n"), map(prepared, source)),
                delimiter=delimiter,
                quotechar=quote or None,
                quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
                escapechar=escape or None,
                skipinitialspace=strict and delimiter != " ",
                strict=strict,
            )
            parts, breaks = [], block.count("\n")
            # Few rows at a time keep the garbage collector idle. The last may run past the block.
            while (read := reader.line_num) <= breaks:
                rows: list[list[str]] = []
                try:
                    rows.extend(islice(reader, 256))
                except csv.Error as error:
                    line += read + sum(1 + "".join(row).count("\n") for row in rows)
                    raise quote_error(file, line, "does not close with its value") from error
                parts.append(pa.array(rows, pa.list_(pa.string())))
            cells = pa.concat_arrays(parts)
            values = pc.replace_substring(cells.values, delimiter, separator)
            cells = pa.ListArray.from_arrays(cells.offsets, values)
            spans = 1 + sum_by_record(cells, pc.count_substring(values, "\n"))
        lines = line + np.append(0, spans.cumsum())
        yield Records(cells, lines)
        block, line = read_block(source, file), lines[-1]


def sum_by_record(cells: pa.ListArray, numbers: pa.Array) -> np.ndarray:
    """[records] Each record's sum of `numbers`, which has a number or boolean for each value."""
    return np.diff(np.append(0, np.cumsum(np.asarray(numbers)))[cells.offsets])


def columns_of(cells: pa.ListArray, width: int) -> list[pa.Array]:
    """The records' first `width` columns; null where a value is empty or a record is short."""
    values = pc.if_else(pc.equal(cells.values, ""), None, cells.values)
    starts, ends = np.asarray(cells.offsets[:-1]), np.asarray(cells.offsets[1:])
    return [values.take(pa.array(starts + i, mask=starts + i >= ends)) for i in range(width)]


def quote_error(file: Path, line: int, problem: str) -> DienError:
    return DienError(
        f"A quote in line {line:,} of {file} {problem}. Fix it, or give --quote none if quotes "
        "are plain characters there, or --escape '\\' if a backslash escapes them."
    )
