"""One file's records as a table of text. Each line becomes a row, or is counted as what it is."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from statistics import median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.datasets.csv._records import (
    Records,
    columns_of,
    open_text,
    quote_error,
    read_block,
    read_records,
    sum_by_record,
)
from dien_batch.datasets.csv._types import ID_NAME, MISSING, TIME_NAME

# Where two fit equally well, the comma is the likelier to be part of a value.
_SEPARATORS = ("\t", ";", "|", "::", ",")
_HEAD_LINES, _SHOWN_LINES = 200, 5
_VALUE = re.compile(r"[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?|\d+[-/.]\d+[-/.]\d+.*")  # a number or a date
_JSON = re.compile(r'\ufeff?\s*\[?\s*\{\s*"[^"]*"\s*:')
_Row = Sequence[str]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """What the user has said about the files' lines. None leaves it to the file."""

    encoding: str
    names: Sequence[str] | None
    separator: str | None
    quote: str | None
    """Empty if values are never quoted."""
    escape: str
    skip_lines: int | None
    pad_short_lines: bool


@dataclass
class LineCounts:
    """Where every line of the files went."""

    lines: Counter[str] = field(default_factory=Counter)
    """By what became of them."""
    examples: list[tuple[Path, str]] = field(default_factory=list)
    """The first bad lines."""
    separators: set[str] = field(default_factory=set)


def read_rows(
    file: Path, layout: Layout, tally: LineCounts
) -> Iterator[tuple[_Row | None, pa.Table]]:
    """The file's own header, and its rows: trimmed text, null where it is empty."""
    with open_text(file, layout.encoding) as source:
        skipped = sum(1 for _ in zip(range(layout.skip_lines or 0), source, strict=False))
        block = read_block(source, file)
        # UTF-16 without its byte order mark, or UTF-8's mark read as Latin-1, decodes all the same.
        if "\0" in block[:4] or block.count("\0") > len(block) / 10 or block.startswith("ï»¿"):
            raise UnicodeError(f"it is not {layout.encoding.removesuffix('-sig')}")
        if _JSON.match(block) and not layout.separator:
            raise DienError(f"{file} holds JSON. Convert it with `dien-batch prepare json`.")
        separator = layout.separator or _separator(block, layout.names)
        quote = '"' if layout.quote is None else layout.quote
        blocks = read_records(block, source, file, separator, quote, layout.escape, 1 + skipped)
        blocks = map(_trimmed, blocks)
        first = next(blocks, None)
        if first is None or not block.strip("\ufeff\n\t ,;"):
            # Spark writes empty parts, and marks a finished export.
            if not any((folder / "_SUCCESS").exists() for folder in file.parents):
                raise DienError(f"{file} is empty. Check what wrote it, or leave it out.")
            return
        tally.lines.update({"rows": 0, "of headers and titles": skipped})
        tally.separators.add(separator)
        shape = _Shape.find(first, file, layout, separator, block)
        for records in chain([first], blocks):
            yield shape.header, shape.table(records, tally)


def _trimmed(records: Records) -> Records:
    values = pc.utf8_trim(records.cells.values, " \xa0\u3000")
    return Records(pa.ListArray.from_arrays(records.cells.offsets, values), records.lines)


def _separator(block: str, names: _Row | None) -> str:
    """The one that most of the first lines have: a value's own commas are not in the header."""
    lines = re.sub(r'"[^"]*"', "x", block[: 1 << 16]).split("\n")[:_HEAD_LINES]
    lines = [line.strip("\ufeff ") for line in lines if line.strip()]

    def fit(separator: str) -> tuple[int, int]:
        widths = [line.count(separator) + 1 for line in lines if separator in line]
        return len(widths), widths.count(len(names or ()))

    if lines and lines[0].isidentifier() and ID_NAME.search(lines[0]):
        return ","  # a list of ids, which may hold anything
    choices = (max(_SEPARATORS, key=fit), " ")
    return next((choice for choice in choices if 3 * fit(choice)[0] > len(lines)), ",")


@dataclass(frozen=True)
class _Shape:
    """Which records of a file are rows. It is found from the first ones."""

    file: Path
    header: _Row | None
    names: _Row
    start: int
    """Records that start before this line are a title or the header."""
    lengths: Sequence[int]
    """The numbers of values that a row may have. Those past the last column must be empty."""
    separator: str
    is_spaced: bool
    """Whether a space follows each separator."""
    trusts_quotes: bool

    @classmethod
    def find(
        cls, first: Records, file: Path, layout: Layout, separator: str, block: str
    ) -> "_Shape":
        head = zip(first.lines, first.cells[:_HEAD_LINES].to_pylist(), strict=False)
        filled = [(line, row) for line, row in head if any(row)]
        if not filled:
            raise DienError(f"{file} starts with no usable line. Check it, or give --skip-lines.")
        lines, rows = zip(*filled, strict=True)
        above, header = _find_header(rows, layout, file)
        for title in rows[: above - (layout.names is None)]:
            _log.info(f"Not part of the table: {_shown(title, separator)}")

        names, body = list(layout.names or header or ()), rows[above:]
        # An unnamed last column without values is only a separator at the end of each line.
        while not names[-1] and names[:-1] and not any(any(r[len(names) - 1 :]) for r in body):
            names.pop()
        width, usual = len(names), Counter(map(len, body))
        widest = header or max(body or rows, key=lambda row: usual[len(row)])
        if any(widest[width:]) or max(map(len, rows)) < width:
            raise DienError(
                f"--names gives {width} names, but {file} has {len(widest)} columns: "
                f"{_shown(widest, separator)}. Name each one."
            )

        # A line of another length may have lost or gained a value anywhere. It is a row only if
        # that length is its writer's habit, or if the last column is always filled.
        lengths = [width, *(n for n in usual if n > width and 4 * usual[n] > len(body))]
        if all(row[width - 1] for row in body if len(row) >= width):
            lengths.append(width + 1)
            is_needed = ID_NAME.search(names[-1]) or TIME_NAME.search(names[-1])
            if 4 * usual[width - 1] > len(body) and not is_needed:
                lengths.append(width - 1)
        if layout.pad_short_lines:
            lengths.extend(range(width))

        return cls(
            file,
            header and header[:width],
            [name or f"column{i + 1}" for i, name in enumerate(names)],
            start=lines[above - 1] + 1 if above else 0,
            lengths=lengths,
            separator=separator,
            is_spaced=block.count(separator + " ") > 0.9 * block.count(separator),
            trusts_quotes=layout.quote is not None or width == 1,
        )

    def table(self, records: Records, tally: LineCounts) -> pa.Table:
        cells, lines, spans = records.cells, records.lines[:-1], np.diff(records.lines)
        width, lengths = len(self.names), np.diff(cells.offsets)
        columns = columns_of(cells, width)
        filled = sum_by_record(cells, pc.not_equal(cells.values, ""))
        inside = sum(np.asarray(column.is_valid()) for column in columns)
        fits = np.isin(lengths, self.lengths) & (filled == inside)

        is_body = (lines >= self.start) & (filled > 0)
        is_header = is_body & self._headers(records, filled)
        is_total = np.asarray(pc.is_in(columns[0], pa.array(["Total", "TOTAL", "Grand Total"])))
        is_total = is_total & bool(ID_NAME.search(self.names[0]))
        is_row = is_body & ~is_header & fits & ~is_total
        is_bad = is_body & ~is_header & ~is_row
        self._check_quotes(records, is_bad)

        tally.lines["rows"] += is_row.sum()
        tally.lines["inside quoted values"] += (spans[is_row] - 1).sum()
        tally.lines["of headers and titles"] += spans[is_header | (lines < self.start)].sum()
        tally.lines["empty"] += spans[(lines >= self.start) & (filled == 0)].sum()
        tally.lines["bad"] += spans[is_bad].sum()
        for i in np.flatnonzero(is_bad)[: _SHOWN_LINES - len(tally.examples)]:
            kind = "missing columns" if lengths[i] < width else "too many columns"
            text = _shown(cells[i].as_py(), self.separator)
            example = f"line {lines[i]:,}, {'a total' if fits[i] else kind}: {text}"
            tally.examples.append((self.file, example))
        return pa.table(columns, names=self.names).filter(is_row)

    def _headers(self, records: Records, filled: np.ndarray) -> np.ndarray:
        """Where files were joined, each one's header is a record."""
        header = self.header or self.names
        words = pa.array([name for name in header if name])
        named = sum_by_record(records.cells, pc.is_in(records.cells.values, words))
        is_header = (2 * named > filled) & (named >= min(2, len(words)))
        for i in np.flatnonzero(is_header & (records.lines[:-1] >= self.start)):
            row = records.cells[i].as_py()
            if list(filter(None, row)) != words.to_pylist():
                raise DienError(
                    f"Line {records.lines[i]:,} of {self.file} is another header than its first: "
                    f"{_shown(row, self.separator)}. If files were joined, give them one by one. "
                    "If the first line is no header, give --names."
                )
        return is_header

    def _check_quotes(self, records: Records, is_bad: np.ndarray) -> None:
        """Two stray quotes make one value of the lines between them, and that is a valid CSV."""
        cells, is_long = records.cells, np.diff(records.lines) > 1
        if is_bad.any():
            is_escaped = sum_by_record(cells, pc.ends_with(cells.values, "\\")) > 0
            for i in np.flatnonzero(is_bad & (is_long | is_escaped))[:1]:
                raise quote_error(self.file, records.lines[i], "leaves it the wrong columns")
        if is_long.any() and not self.trusts_quotes:
            marks = np.asarray(pc.count_substring(cells.values, self.separator))
            if not self.is_spaced:  # then a comma with a space after it is prose
                marks = marks - np.asarray(pc.count_substring(cells.values, self.separator + " "))
            has_breaks = np.asarray(pc.match_substring(cells.values, "\n"))
            has_row = has_breaks & (marks >= len(self.names) - 1)
            for i in np.flatnonzero(sum_by_record(cells, has_row))[:1]:
                problem = "spans lines that look like rows; --quote '\"' takes them as one value"
                raise quote_error(self.file, records.lines[i], problem)


def _find_header(rows: Sequence[_Row], layout: Layout, file: Path) -> tuple[int, _Row | None]:
    """How many of the first rows are above the table's body, and the header among them."""
    # A title has fewer words than the header. pandas leaves the first column unnamed.
    width = median_high(map(len, rows))
    at, sizes = 0, [min(1 + sum(map(bool, row[1:])), width) for row in rows]
    if layout.skip_lines is None:
        usual = median_high(sizes)
        is_full = [
            size >= usual and len(row) >= width for size, row in zip(sizes, rows, strict=True)
        ]
        above = takewhile(lambda i: not (is_full[i] and _has_values(rows[i])), range(len(rows)))
        at = max((i for i in above if not _has_values(rows[i])), key=sizes.__getitem__, default=0)
    row, below = rows[at], rows[at + 1 :]

    if layout.names is not None:
        same = [b for a, b in zip(row, layout.names, strict=False) if a.casefold() == b.casefold()]
        if not (2 * len(same) > len(row) or any(map(ID_NAME.search, same)) or _heads(row, below)):
            return 0, None
        if 2 * sizes[at] <= width:  # a title, and no header
            return at + 1, None
    elif _has_values(row):
        raise DienError(
            f"{file} starts with values, not with a header: {_shown(row, ',')}. Name its columns, "
            "as in --names user_id,item_id,timestamp, or pass over a title with --skip-lines."
        )
    if layout.skip_lines is None and below and below[0] != row and _heads(below[0], below[1:]):
        raise DienError(
            f"{file} seems to have two headers: {_shown(row, ',')} and {_shown(below[0], ',')}. "
            "Remove one, or give the number of lines above the header with --skip-lines."
        )
    return at + 1, row


def _heads(row: _Row, below: Sequence[_Row]) -> bool:
    """Whether a row has only words, and one of them stands above numbers or dates."""
    for i, word in enumerate(row):
        values = [other[i] for other in below if any(other[i : i + 1]) and other[i] != word]
        values = [value for value in values if value not in MISSING]
        is_word = word and not word[0].isdigit() and word not in MISSING
        if is_word and values and all(map(_VALUE.fullmatch, values)):
            return not _has_values(row)
    return False


def _has_values(row: _Row) -> bool:
    return any(map(_VALUE.fullmatch, row))


def _shown(row: _Row, separator: str) -> str:
    return repr(separator.join(row)[:100])
