"""Turning one file's records into a table of text. Every line that is no row is counted."""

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
from dien_batch.options import CsvOptions

# The first wins a tie. The comma is last, since it is the likeliest to be part of a value.
_SEPARATORS = ("\t", ";", "|", "::", ",")
_HEAD_LINES = 200  # a file's separator, header and row length are inferred from these
_SHOWN_LINES = 5  # of the bad lines
_VALUE = re.compile(r"[-+]?\.?\d[\d.,]*([eE][-+]?\d+)?|\d+[-/.]\d+[-/.]\d+.*")  # a number or a date
_JSON = re.compile(r'\ufeff?\s*\[?\s*\{\s*"[^"]*"\s*:')
_Row = Sequence[str]
_log = logging.getLogger(__name__)


@dataclass
class LineCounts:
    """What became of the lines of all files so far."""

    lines: Counter[str] = field(default_factory=Counter)
    """How many were rows, headers, empty and so on."""
    examples: list[tuple[Path, str]] = field(default_factory=list)
    """The first bad lines."""
    separators: set[str] = field(default_factory=set)


def read_rows(
    file: Path, options: CsvOptions, counts: LineCounts
) -> Iterator[tuple[_Row | None, pa.Table]]:
    """For each block, the file's header and a table of trimmed text. Empty values are null."""
    with open_text(file, options.encoding) as source:
        skipped = sum(1 for _ in zip(range(options.skip_lines or 0), source, strict=False))
        block = read_block(source, file)
        # These decode without an error: UTF-16 without a byte order mark, and UTF-8 as Latin-1.
        if "\0" in block[:4] or block.count("\0") > len(block) / 10 or block.startswith("ï»¿"):
            raise UnicodeError(f"it is not {options.encoding.removesuffix('-sig')}")
        if _JSON.match(block) and not options.separator:
            raise DienError(f"{file} holds JSON. Convert it with `dien-batch prepare json`.")
        separator = (options.separator or "").replace("\\t", "\t")
        separator = separator or _infer_separator(block, options.column_names)
        quote = "" if options.quote == "none" else options.quote or '"'
        escape = options.escape or ""
        blocks = read_records(block, source, file, separator, quote, escape, 1 + skipped)
        blocks = map(_trimmed, blocks)
        first = next(blocks, None)
        if first is None or not block.strip("\ufeff\n\t ,;"):
            # Spark writes empty parts, and marks a finished export.
            if not any((folder / "_SUCCESS").exists() for folder in file.parents):
                raise DienError(f"{file} is empty. Check what wrote it, or leave it out.")
            return
        counts.lines.update({"rows": 0, "of headers and titles": skipped})
        counts.separators.add(separator)
        layout = _Layout.find(first, file, options, separator, block)
        for records in chain([first], blocks):
            yield layout.header, layout.table(records, counts)


def _trimmed(records: Records) -> Records:
    values = pc.utf8_trim(records.cells.values, " \xa0\u3000")
    return Records(pa.ListArray.from_arrays(records.cells.offsets, values), records.lines)


def _infer_separator(block: str, names: _Row | None) -> str:
    """The separator that most of the first lines have. A space is the last resort."""
    lines = re.sub(r'"[^"]*"', "x", block[: 1 << 16]).split("\n")[:_HEAD_LINES]
    lines = [line.strip("\ufeff ") for line in lines if line.strip()]

    def fit(separator: str) -> tuple[int, int]:
        widths = [line.count(separator) + 1 for line in lines if separator in line]
        return len(widths), widths.count(len(names or ()))

    if lines and lines[0].isidentifier() and ID_NAME.search(lines[0]):
        return ","  # a single column of ids, which may hold spaces and the like
    choices = (max(_SEPARATORS, key=fit), " ")
    return next((choice for choice in choices if 3 * fit(choice)[0] > len(lines)), ",")


@dataclass(frozen=True)
class _Layout:
    """What the rows of a file look like, as inferred from its first records."""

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
    """Whether a quoted value may span lines that look like rows."""

    @classmethod
    def find(
        cls, first: Records, file: Path, options: CsvOptions, separator: str, block: str
    ) -> "_Layout":
        head = zip(first.lines, first.cells[:_HEAD_LINES].to_pylist(), strict=False)
        filled = [(line, row) for line, row in head if any(row)]
        if not filled:
            raise DienError(f"{file} starts with no usable line. Check it, or give --skip-lines.")
        lines, rows = zip(*filled, strict=True)
        above, header = _find_header(rows, options, file)
        for title in rows[: above - (options.names is None)]:
            _log.info(f"Not part of the table: {_shown(title, separator)}")

        names, body = list(options.column_names or header or ()), rows[above:]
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

        return cls(
            file,
            header and header[:width],
            [name or f"column{i + 1}" for i, name in enumerate(names)],
            start=lines[above - 1] + 1 if above else 0,
            lengths=_row_lengths(names, body, options.pad_short_lines),
            separator=separator,
            is_spaced=block.count(separator + " ") > 0.9 * block.count(separator),
            trusts_quotes=options.quote is not None or width == 1,
        )

    def table(self, records: Records, counts: LineCounts) -> pa.Table:
        """The records that are rows. The others are added to `counts`."""
        cells, lines, spans = records.cells, records.lines[:-1], np.diff(records.lines)
        width, lengths = len(self.names), np.diff(cells.offsets)
        columns = columns_of(cells, width)
        filled = sum_by_record(cells, pc.not_equal(cells.values, ""))
        filled_in_columns = sum(np.asarray(column.is_valid()) for column in columns)
        fits = np.isin(lengths, self.lengths) & (filled == filled_in_columns)

        is_body = (lines >= self.start) & (filled > 0)
        is_header = is_body & self._headers(records, filled)
        is_total = np.asarray(pc.is_in(columns[0], pa.array(["Total", "TOTAL", "Grand Total"])))
        is_total = is_total & bool(ID_NAME.search(self.names[0]))
        is_row = is_body & ~is_header & fits & ~is_total
        is_bad = is_body & ~is_header & ~is_row
        self._check_quotes(records, is_bad)

        counts.lines["rows"] += is_row.sum()
        counts.lines["inside quoted values"] += (spans[is_row] - 1).sum()
        counts.lines["of headers and titles"] += spans[is_header | (lines < self.start)].sum()
        counts.lines["empty"] += spans[(lines >= self.start) & (filled == 0)].sum()
        counts.lines["bad"] += spans[is_bad].sum()
        for i in np.flatnonzero(is_bad)[: _SHOWN_LINES - len(counts.examples)]:
            kind = "missing columns" if lengths[i] < width else "too many columns"
            text = _shown(cells[i].as_py(), self.separator)
            example = f"line {lines[i]:,}, {'a total' if fits[i] else kind}: {text}"
            counts.examples.append((self.file, example))
        return pa.table(columns, names=self.names).filter(is_row)

    def _headers(self, records: Records, filled: np.ndarray) -> np.ndarray:
        """[records] Which ones repeat the header, as in files that were concatenated."""
        header = self.header or self.names
        words = pa.array([name for name in header if name])
        named = sum_by_record(records.cells, pc.is_in(records.cells.values, words))
        is_header = (2 * named > filled) & (named >= min(2, len(words)))
        for i in np.flatnonzero(is_header & (records.lines[:-1] >= self.start)):
            row = records.cells[i].as_py()
            if list(filter(None, row)) != words.to_pylist():
                raise DienError(
                    f"Line {records.lines[i]:,} of {self.file} is another header, which differs "
                    f"from the first: {_shown(row, self.separator)}. If files were joined, give "
                    "them one by one. If the first line is not a header, give --names."
                )
        return is_header

    def _check_quotes(self, records: Records, is_bad: np.ndarray) -> None:
        """Refuse stray quotes. Two of them are valid CSV, but swallow the rows between them."""
        cells, is_multiline = records.cells, np.diff(records.lines) > 1
        if is_bad.any():
            is_escaped = sum_by_record(cells, pc.ends_with(cells.values, "\\")) > 0
            for i in np.flatnonzero(is_bad & (is_multiline | is_escaped))[:1]:
                raise quote_error(
                    self.file, records.lines[i], "gives the line the wrong number of columns"
                )
        if is_multiline.any() and not self.trusts_quotes:
            marks = np.asarray(pc.count_substring(cells.values, self.separator))
            if not self.is_spaced:  # then a comma with a space after it is prose
                marks = marks - np.asarray(pc.count_substring(cells.values, self.separator + " "))
            has_breaks = np.asarray(pc.match_substring(cells.values, "\n"))
            has_row = has_breaks & (marks >= len(self.names) - 1)
            for i in np.flatnonzero(sum_by_record(cells, has_row))[:1]:
                problem = "spans lines that look like rows; --quote '\"' takes them as one value"
                raise quote_error(self.file, records.lines[i], problem)


def _row_lengths(names: _Row, body: Sequence[_Row], pads_short_lines: bool) -> list[int]:
    """The numbers of values that a row may have, given the file's first rows.

    A line of another length may have lost or gained a value anywhere. So a length is accepted only
    if over a quarter of the lines have it, or if a full last column shows that nothing has moved.
    """
    width, counts = len(names), Counter(map(len, body))
    common = [length for length, count in counts.items() if 4 * count > len(body)]
    lengths = [width, *(length for length in common if length > width)]
    if all(row[width - 1] for row in body if len(row) >= width):
        lengths.append(width + 1)
        is_required = ID_NAME.search(names[-1]) or TIME_NAME.search(names[-1])
        if width - 1 in common and not is_required:
            lengths.append(width - 1)
    return [*lengths, *range(width)] if pads_short_lines else lengths


def _find_header(rows: Sequence[_Row], options: CsvOptions, file: Path) -> tuple[int, _Row | None]:
    """How many of the first records are titles or the header, and that header if there is one."""
    # The header is the fullest record of words above the first full record of values. The first
    # cell always counts as filled, since pandas leaves its index column unnamed.
    width = median_high(map(len, rows))
    at, sizes = 0, [min(1 + sum(map(bool, row[1:])), width) for row in rows]
    if options.skip_lines is None:
        usual = median_high(sizes)
        is_full = [
            size >= usual and len(row) >= width for size, row in zip(sizes, rows, strict=True)
        ]
        above = takewhile(lambda i: not (is_full[i] and _has_values(rows[i])), range(len(rows)))
        at = max((i for i in above if not _has_values(rows[i])), key=sizes.__getitem__, default=0)
    row, below = rows[at], rows[at + 1 :]

    if (names := options.column_names) is not None:
        same = [b for a, b in zip(row, names, strict=False) if a.casefold() == b.casefold()]
        if not (
            2 * len(same) > len(row) or any(map(ID_NAME.search, same)) or _is_header(row, below)
        ):
            return 0, None
        if 2 * sizes[at] <= width:  # a title, and no header
            return at + 1, None
    elif _has_values(row):
        raise DienError(
            f"{file} starts with values, not with a header: {_shown(row, ',')}. Name its columns, "
            "as in --names user_id,item_id,timestamp, or skip a title with --skip-lines."
        )
    if options.skip_lines is None and below and below[0] != row and _is_header(below[0], below[1:]):
        raise DienError(
            f"{file} seems to have two headers: {_shown(row, ',')} and {_shown(below[0], ',')}. "
            "Remove one, or give the number of lines above the header with --skip-lines."
        )
    return at + 1, row


def _is_header(row: _Row, below: Sequence[_Row]) -> bool:
    """Whether a record has only words, and one of them stands above numbers or dates."""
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
