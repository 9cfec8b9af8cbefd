"""`Histories` whose events are on disk.

A *shard* is the events of some consecutive users. Each array that `Histories` computes over all
events is computed here for one shard at a time, and joined on disk. Its look-ups work unchanged.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.tables.columns._groups import expand_groups
from dien_batch.tables.columns._ids import ID_TYPE
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._vocabulary import Indices, Mask, Vocabulary
from dien_batch.tables.events._histories import Histories, PairIndex
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.parquet._memory import Table
from dien_batch.tables.shards import _parts
from dien_batch.tables.shards._scratch import Scratch, Spool
from dien_batch.tables.shards._sorting import shard_tables

# Cached arrays that stay valid when the items get other indices.
_KEPT_ON_REINDEXING = "owners", "baskets", "basket_starts", "repeats"


class Shard(NamedTuple):
    """In `own`, users are numbered from 1 and events from 0. Items keep the whole log's indices."""

    own: Histories
    span: slice
    """The positions of its events in the whole log."""
    users_before: int


@dataclass(frozen=True)
class ShardedHistories(Histories):
    """Only arrays with an entry for each user or item are in memory."""

    scratch: Scratch = field(kw_only=True)

    @classmethod
    def of_table(
        cls, source: Table, layout: EventColumns, clock: Clock, until: Times | None, to: Scratch
    ) -> "ShardedHistories":
        """Like `Histories.read`, for a table of any size."""
        tables = shard_tables(source.before(layout.time, clock, until), layout, to)
        return cls.join((Histories.read(table, layout, clock, until) for table in tables), to)

    @classmethod
    def join(cls, shards: Iterable[Histories], scratch: Scratch) -> "ShardedHistories":
        """Joins one shard or more, in the order of their users. Each may have its own `items`."""
        of_events, of_extras, of_items = Spool(scratch), Spool(scratch), Spool(scratch)
        users, sizes, skipped, items = [], [], 0, pa.array([], ID_TYPE)
        for shard in shards:
            times = shard.times and shard.times.values
            columns = {"item": shard.events, "time": times, "tiebreak": shard.tiebreaks}
            of_events.append(pa.table({name: x for name, x in columns.items() if x is not None}))
            of_extras.append(pa.table(shard.extras))
            of_items.append(pa.table({"id": shard.items.ids}))
            items = pa.chunked_array([items, shard.items.ids]).unique()
            users.append(shard.users.ids)
            sizes.append(np.diff(shard.starts[1:]))
            skipped += shard.skipped

        vocabulary, tables = Vocabulary.of(items), of_events.tables()
        events = scratch.array(
            vocabulary.encode(ids["id"].combine_chunks())[table["item"].to_numpy() - 1]
            for ids, table in zip(of_items.tables(), tables, strict=True)
        )
        extras = pa.concat_tables(of_extras.tables())
        tiebreaks = None
        if shard.tiebreaks is not None:
            tiebreaks = pa.concat_tables(table.select(["tiebreak"]) for table in tables)[0]
        return cls(
            Vocabulary(pa.concat_arrays(users)),
            vocabulary,
            events,
            shard.times and _join_times([x["time"] for x in tables], shard.times.name, scratch),
            {name: extras[name] for name in extras.column_names},
            np.concatenate([[0, 0], *sizes]).cumsum(),
            skipped,
            tiebreaks=tiebreaks,
            scratch=scratch,
        )

    @cached_property
    def spans(self) -> list[slice]:
        return _parts.shard_spans(self.starts)

    def shards(self) -> Iterator[Shard]:
        for span in self.spans:
            first, stop = np.searchsorted(self.starts[1:], [span.start, span.stop]).tolist()
            starts = np.append(0, self.starts[first + 1 : stop + 2] - span.start)
            own = self._subset(Vocabulary(self.users.ids[first:stop]), starts, itemgetter(span))
            yield Shard(own, span, first)

    def collect(self, of_shard: Callable[[Shard], np.ndarray]) -> np.ndarray:
        """Computes an array for each shard, and joins them on disk."""
        return self.scratch.array(map(of_shard, self.shards()))

    def sample(self) -> Histories:
        """All the events of a sample of the users, in memory. A small log is taken whole."""
        users = np.arange(1, self.users.size, _parts.sample_step(len(self.events)))
        sizes = np.diff(self.starts)[users]
        rows, steps = expand_groups(sizes)
        events = self.starts[users][rows] + steps

        def take(column: Any) -> Any:
            is_array = isinstance(column, np.ndarray)
            return column[events] if is_array else _parts.take_in_parts(column, events)

        starts = np.append([0, 0], sizes.cumsum())
        return self._subset(Vocabulary(self.users.decode(users)), starts, take)

    def where(self, chosen: Mask) -> "ShardedHistories":
        """Keeps only the `chosen` events. Each user must have at least one of them."""

        def kept(shard: Shard) -> Histories:
            rows = np.flatnonzero(chosen[shard.span])
            starts = rows.searchsorted(shard.own.starts)
            return self._subset(shard.own.users, starts, lambda x: x[shard.span].take(rows))

        return self.join(map(kept, self.shards()), self.scratch)

    def indexed_by(self, catalog: Vocabulary) -> "ShardedHistories":
        items, indices = catalog.extended(self.items.ids)
        events = self.scratch.array(indices[part - 1] for part in _parts.parts(self.events))
        indexed = replace(self, items=items, events=events)
        vars(indexed).update({x: vars(self)[x] for x in _KEPT_ON_REINDEXING if x in vars(self)})
        return indexed

    def ends_before(self, users: Indices, cutoffs: Times) -> Indices:
        ends, order = np.zeros(len(users), np.int64), np.argsort(users, kind="stable")
        in_order, first = users[order], 0
        for own, span, before in self.shards():
            stop = int(in_order.searchsorted(before + own.users.size))
            rows, first = order[first:stop], stop  # the first shard also gets the unknown user
            if len(rows):
                limits = cutoffs.take(rows) if len(cutoffs.values) > 1 else cutoffs
                ends[rows] = own.ends_before(users[rows] - before, limits) + span.start
        return ends

    @cached_property
    def owners(self) -> Indices:
        return self.collect(lambda shard: shard.own.owners + shard.users_before)

    @cached_property
    def baskets(self) -> Indices:
        return self._running(lambda own: own.baskets)

    @cached_property
    def basket_starts(self) -> Indices:
        return self._running(lambda own: own.basket_starts)

    @cached_property
    def repeats(self) -> Indices:
        return self._running(lambda own: own.repeats)

    @cached_property
    def pair_index(self) -> PairIndex:
        def of_shard(shard: Shard) -> tuple[Indices, Indices, Indices]:
            pairs, positions, timeline = shard.own.pair_index
            firsts = timeline // (len(pairs) + 1) + shard.span.start
            positions = positions + shard.span.start
            pairs = pairs + shard.users_before * self.items.size
            return pairs, positions, firsts * (len(self.events) + 1) + positions

        return PairIndex(*self.scratch.arrays(map(of_shard, self.shards())))

    def _running(self, of_shard: Callable[[Histories], Indices]) -> Indices:
        """Joins running counts, each of which starts at 0 and ends with its total."""

        def continued() -> Iterator[Indices]:
            total = 0
            for shard in self.shards():
                counts = of_shard(shard.own) + total
                yield counts[:-1]
                total = counts[-1]
            yield counts[-1:]

        return self.scratch.array(continued())

    def _subset(self, users: Vocabulary, starts: Indices, take: Callable[[Any], Any]) -> Histories:
        """The histories of some users. `take` selects their events from a column."""
        return Histories(
            users,
            self.items,
            take(self.events),
            self.times and Times(self.times.name, take(self.times.values)),
            {name: take(column) for name, column in self.extras.items()},
            starts,
            skipped=0,
            tiebreaks=None if self.tiebreaks is None else take(self.tiebreaks),
            has_baskets=self.has_baskets,
            positive=None if self.positive is None else take(self.positive),
        )


def _join_times(shards: list[pa.ChunkedArray], name: str, scratch: Scratch) -> Times:
    """Joins the shards' times. Those that were parsed from text may have different types."""
    shards = [times for times in shards if len(times)] or shards[:1]
    try:
        schemas = [pa.schema([("time", times.type)]) for times in shards]
        dtype = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        values = scratch.array(times.cast(dtype).to_numpy() for times in shards)
    except pa.ArrowException as error:
        forms = " and ".join(sorted({str(times.type) for times in shards}))
        raise DienError(
            f"The times in {name} are written in different ways, which read as {forms}. "
            "Convert them all to one."
        ) from error
    array = pa.Array.from_buffers(dtype, len(values), [None, pa.py_buffer(values.view(np.uint8))])
    # Units may also differ between shards, which only a sample of all of them can show.
    Clock().read(pa.chunked_array([array.take(_parts.sample_places(len(array)))]), name)
    return Times(name, pa.chunked_array([array]))
