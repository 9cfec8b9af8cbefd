"""Scoring the candidates of a set of users whose histories are all at hand.

The Beam job makes one cohort of each bucket; `predict` makes one of everybody.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.scoring._candidates import ROLE, Candidates, check_new_columns
from dien_batch.scoring._counts import Counts
from dien_batch.scoring._graph import Model
from dien_batch.scoring._options import Options
from dien_batch.scoring._queries import Queries, score_queries, strongest_attention
from dien_batch.scoring._ranking import top_rows
from dien_batch.tables._encoders import KeyedTable, encode_profiles, encode_rows
from dien_batch.tables._events import EventColumns
from dien_batch.tables._histories import Histories
from dien_batch.tables._ids import canonical_ids, restore_ids
from dien_batch.tables._schemas import plain_table, with_types
from dien_batch.tables._times import Clock
from dien_batch.tables._vocabulary import UNKNOWN, Vocabulary

Outcome = Literal["scored", "rejected"]
_CATALOG_ROWS = 250_000


class Cohort:
    def __init__(
        self, model: Model, options: Options, histories: pa.Table, users: pa.Table | None
    ) -> None:
        self._model, self._options = model, options
        self._columns = model.encoders.columns.updated(options.columns, "--column")
        self._clock = Clock(options.time_unit, options.time_zone)
        self._table = histories
        self._layout = EventColumns.find(histories.schema, self._columns, "histories")
        self._histories = Histories.read(histories, self._layout, self._clock)
        self._events = self._histories.items.translation_to(model.encoders.items)[
            self._histories.events
        ]
        self._profiles = None
        if users is not None:
            self._profiles = KeyedTable.read(users, self._columns, "user_id", "users")
        self.counts = Counts(
            history_rows=len(histories),
            events=len(self._events),
            skipped_events=self._histories.skipped,
            unknown_item_events=int((self._events == UNKNOWN).sum()),
        )

    def score(self, chunks: Iterable[pa.Table] | None) -> Iterator[tuple[Outcome, pa.Table]]:
        """Score one or more chunks of candidates, or else the whole catalog, a chunk at a time.

        Both outcomes appear at least once, if only as empty tables. `counts` is whole afterwards.
        """
        users, cold_users, best = [], [], []
        for chunk in self._catalog() if chunks is None else chunks:
            check_new_columns(chunk.schema, self._columns, self._options)
            candidates, rejected = self._read(plain_table(chunk))
            self._count_read(chunk, rejected)
            yield "rejected", with_types(rejected, chunk.schema)

            queries = self._queries(candidates)
            users.append(candidates.users.unique())
            cold_users.append(candidates.users.filter(queries.lengths == 0).unique())
            self.counts.unknown_item_rows += int((queries.items == UNKNOWN).sum())
            if self._options.exclude_seen:
                candidates, queries = self._without_seen(candidates, queries)

            scores = score_queries(self._model, self._events, queries)
            rows = candidates.rows.append_column(self._columns.score, pa.array(scores))
            if self._options.top_k:
                best.append(self._top(candidates, rows, self._options.top_k)[0])
            else:
                yield "scored", self._finish(rows, chunk.schema)

        if self._options.top_k:
            # A user's best overall are among the best of each chunk.
            rows = pa.concat_tables(best)
            rows, ranks = self._top(self._read(rows)[0], rows, self._options.top_k)
            yield (
                "scored",
                self._finish(rows.append_column(self._columns.rank, ranks), chunk.schema),
            )
        self._count_users(Vocabulary.of(*users), Vocabulary.of(*cold_users))

    def _read(self, table: pa.Table) -> tuple[Candidates, pa.Table]:
        return Candidates.read(table, self._columns, self._options, self._clock)

    def _queries(self, candidates: Candidates) -> Queries:
        encoders, histories = self._model.encoders, self._histories
        distinct, users = Vocabulary.encoding(candidates.users)
        owners = distinct.translation_to(histories.users)

        ends = histories.starts[owners + 1]
        if self._options.as_of:
            as_of = self._clock.read(pa.chunked_array([[self._options.as_of]]), "--as-of")
            if as_of.values.null_count:
                raise DienError("--as-of is not a time. Write it as 2024-01-31T12:00:00Z.")
            ends = histories.ends_before(owners, as_of)
        ends, owners = ends[users], owners[users]
        if candidates.times:
            ends = np.minimum(ends, histories.ends_before(owners, candidates.times))

        return Queries(
            users,
            ends,
            np.minimum(ends - histories.starts[owners], encoders.max_history),
            encoders.items.encode(candidates.items),
            encode_profiles(encoders.profile, self._profiles, distinct)[users],
            encode_rows(encoders.context, candidates.rows, ROLE),
        )

    def _without_seen(self, candidates: Candidates, queries: Queries) -> tuple[Candidates, Queries]:
        users = self._histories.users.encode(candidates.users)
        items = self._histories.items.encode(candidates.items)
        seen = self._histories.has_seen(users, items, queries.ends)
        self.counts.rows_seen += int(seen.sum())
        return candidates.filter(pa.array(~seen)), queries[~seen]

    def _top(self, candidates: Candidates, rows: pa.Table, k: int) -> tuple[pa.Table, pa.Array]:
        kept, ranks = top_rows(candidates, rows[self._columns.score], k)
        self.counts.rows_below_top_k += len(rows) - len(kept)
        return rows.take(kept), pa.array(ranks, pa.int32())

    def _finish(self, rows: pa.Table, schema: pa.Schema) -> pa.Table:
        if self._options.explain:
            explanations = self._explain(rows, self._options.explain)
            rows = rows.append_column(self._columns.explanation, explanations)
        self.counts.add_written(rows[self._columns.score].to_numpy())
        return with_types(rows, schema)

    def _explain(self, rows: pa.Table, count: int) -> pa.Array:
        """A second pass, so that only rows that are written pay for it."""
        queries = self._queries(self._read(rows)[0])
        count = min(count, self._model.encoders.max_history)
        steps, weights = strongest_attention(self._model, self._events, queries, count)
        real = np.arange(count) < queries.lengths[:, None]
        events = self._histories.events[((queries.ends - queries.lengths)[:, None] + steps)[real]]
        ids = restore_ids(self._histories.items.ids, self._layout.item_type(self._table.schema))
        entries = pa.StructArray.from_arrays(
            [ids.take(events - 1), weights[real]], ["item_id", "weight"]
        )
        return pa.ListArray.from_arrays(np.append(0, real.sum(axis=1).cumsum()), entries)

    def _catalog(self) -> Iterator[pa.Table]:
        """Every known item for every user of the histories, a few users at a time."""
        if not self._options.top_k:
            raise DienError("Give candidates, or --top-k to rank the whole catalog.")
        if self._model.encoders.context:
            raise DienError("The model uses context features, so it needs --candidates with them.")
        column = self._table[self._layout.user]
        users = restore_ids(
            Vocabulary.of(canonical_ids(column, self._layout.user)).ids, column.type
        )
        items = restore_ids(
            self._model.encoders.items.ids, self._layout.item_type(self._table.schema)
        )
        step = max(_CATALOG_ROWS // len(items), 1) * len(items)
        total = len(users) * len(items)
        for start in range(0, max(total, 1), step):
            user, item = np.divmod(np.arange(start, min(start + step, total)), len(items))
            yield pa.table(
                {self._columns.user_id: users.take(user), self._columns.item_id: items.take(item)}
            )

    def _count_read(self, chunk: pa.Table, rejected: pa.Table) -> None:
        self.counts.rows_read += len(chunk)
        self.counts.rows_rejected += len(rejected)
        for reason in rejected.columns[-1].value_counts().to_pylist():
            self.counts.rejected_by_reason[reason["values"]] += reason["counts"]

    def _count_users(self, users: Vocabulary, cold_users: Vocabulary) -> None:
        self.counts.users, self.counts.cold_users = len(users.ids), len(cold_users.ids)
        if self._profiles:
            with_profile = np.count_nonzero(np.unique(users.encode(self._profiles.ids)))
            self.counts.users_without_profile = len(users.ids) - int(with_profile)
