"""Sorts a table of events in any order into shards of users, by a sample sort on disk.

A sample of the ids tells where to cut the users into shards. Each chunk of the table is written in
the order of its rows' shards, and each shard is then gathered from all the chunks.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.tables.columns._groups import grouping_order
from dien_batch.tables.columns._ids import ID_TYPE, canonical_ids
from dien_batch.tables.columns._types import empty_table, list_lengths, plain_column, plain_type
from dien_batch.tables.columns._vocabulary import UNKNOWN, Vocabulary
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.parquet._memory import Table
from dien_batch.tables.parquet._splits import rechunk
from dien_batch.tables.shards import _parts
from dien_batch.tables.shards._scratch import Scratch, Spool, rows_between

_SAMPLED_EACH = 100  # ids for each shard, whose sizes then differ by about a tenth
_EVENT_BYTES = 64  # a chunk holds fewer events if they are larger than this
_SHARD = "__shard__"


def shard_tables(source: Table, layout: EventColumns, scratch: Scratch) -> Iterator[pa.Table]:
    """One table or more, each with all the rows of some users. They come in the order of ids."""
    for column in source.schema:
        if pa.types.is_dictionary(plain_type(column.type)):  # Arrow cannot read these back
            raise DienError(
                f"Column {column.name!r} of the {source.role} table holds categories of "
                f"{column.type.value_type}. Convert them to text."
            )
    firsts, spool = _first_users(source, layout), Spool(scratch)
    for chunk in chunks_of(source, layout):
        ids = canonical_ids(chunk[layout.user], layout.user)
        indices = Vocabulary.encoding(pa.concat_arrays([firsts, ids]))[1]
        of_firsts, of_rows = np.split(indices, [len(firsts)])
        shards = of_firsts.searchsorted(of_rows, side="right")
        # Rows without an id are only counted, and together they might overfill a shard.
        shards[of_rows == UNKNOWN] = np.arange(ids.null_count) % (len(firsts) + 1)
        shards = shards.astype(np.min_scalar_type(len(firsts) + 1))
        columns = {name: plain_column(chunk[name]) for name in chunk.column_names}
        spool.append(pa.table(columns | {_SHARD: shards}).take(grouping_order(shards)))
    runs = spool.tables()
    for shard in range(len(firsts) + 1):
        rows = list(rows_between(runs, _SHARD, shard, shard + 1))
        yield pa.concat_tables(rows) if rows else empty_table(source.schema)


def chunks_of(source: Table, layout: EventColumns) -> Iterator[pa.Table]:
    """The rows in their own order, about a shard's events at a time."""
    most = _parts.SHARD_EVENTS

    def pieces() -> Iterator[pa.Table]:
        for batch in source.batches():  # a table in memory is one batch
            rows = len(batch) // (layout.count(batch) // most + 1) + 1
            yield from (batch.slice(first, rows) for first in range(0, len(batch), rows))

    return rechunk(pieces(), most // 2, most * _EVENT_BYTES // 2)


def _first_users(source: Table, layout: EventColumns) -> pa.Array:
    """The id of the first user of each shard but the first, chosen from a sample of the events."""
    keys = source.select([layout.user, layout.item] if layout.in_lists else [layout.user])
    step, rng = max(_parts.SHARD_EVENTS // _SAMPLED_EACH, 1), np.random.default_rng(0)
    sample = [pa.array([], ID_TYPE)]
    for chunk in chunks_of(keys, layout):
        events = rng.integers(max(layout.count(chunk), 1), size=layout.count(chunk) // step)
        if layout.in_lists:
            ends = list_lengths(chunk[layout.item]).cumsum()
            events = ends.searchsorted(events, side="right")
        sample.append(canonical_ids(plain_column(chunk[layout.user]).take(events), layout.user))
    ids, each = pa.concat_arrays(sample).drop_null().sort(), _parts.SHARD_EVENTS // step
    return ids[each::each].unique()
