"""Sharing out the reading. The list is stored beside the output, so the job graph stays small."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import TypeAdapter

from dien_batch.scoring import JobTables
from dien_batch.tables import ParquetTable, Split

READ_ROWS = 500_000
READ_BYTES = 64 << 20


@dataclass(frozen=True)
class Read:
    """One worker's share of reading: a part of a large file, or several small files."""

    role: str
    splits: list[Split]


_READS = TypeAdapter(list[Read])


def list_reads(inputs: JobTables) -> bytes:
    return _READS.dump_json([read for table in inputs.by_user for read in _reads(table)])


def parse_reads(data: bytes) -> list[Read]:
    return _READS.validate_json(data)


def _reads(table: ParquetTable) -> Iterator[Read]:
    held: list[Split] = []
    rows = 0
    for split in table.splits(READ_ROWS):
        if held and rows + split.rows > READ_ROWS:
            yield Read(table.role, held)
            held, rows = [], 0
        held.append(split)
        rows += split.rows
    if held:
        yield Read(table.role, held)
