"""A backtest's data: what lists may be made from, and what the users did next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.retrieval import ItemStatistics, Pairs, Query
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    Indices,
    Mask,
    Table,
    Times,
    Vocabulary,
    canonical_ids,
    find_column,
    hash_ids,
    plain_table,
    read_labels,
    require_column,
    scramble,
)

_MAX_EVENTS = 20_000_000  # of a larger log, a sample of the users is read
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PastAndFuture:
    """A log, cut in two. The judged users are those with a future, and each is a row."""

    table: pa.Table
    """The histories as they were given, of all users who were read."""
    user_column: str
    share_read: float
    histories: Histories
    past: Indices
    """The positions of the events that lists may be made from."""
    users: Vocabulary
    items: Vocabulary
    """Those of `histories`, then those that only the truth has."""
    judged: Indices
    """[rows]: indices into `users`."""
    ends: Indices
    """[rows]: where each one's past ends."""
    truth: Pairs
    users_with_truth: int

    @classmethod
    def read(
        cls,
        source: Table,
        future: Times | Table,
        columns: Columns,
        clock: Clock,
        max_users: int,
        event_columns: Sequence[str],
    ) -> "PastAndFuture":
        """`future` is the time from which the histories are the truth, or a table of it."""
        layout = EventColumns.find(source.schema, columns, source.role, event_columns)
        source = source.select(layout.names)
        head = source.head()
        share = min(_MAX_EVENTS * len(head) / max(layout.count(head) * source.rows, 1), 1) or 1

        def is_read(ids: pa.Array) -> Mask:
            return _lottery(ids) <= share

        table = read_some_users(source, layout.user, is_read)
        log = Histories.read(table, replace(layout, extras=()), clock)
        if log.skipped:
            _log.warning(f"Skipped {log.skipped:,} events without a usable user, item or time.")
        users, items, ends = log.users, log.items, log.starts[1:]
        if isinstance(future, Times):
            ends = log.ends_before(np.arange(users.size), future)
        is_past = np.arange(len(log.events)) < ends[log.owners]
        if isinstance(future, Times):
            _require_both_sides(is_past)
            truth_users, truth_items = log.owners[~is_past], log.events[~is_past]
        else:
            pairs = _read_truth(future, columns, is_read)
            users, truth_users = users.extended(pairs["user"].combine_chunks())
            items, truth_items = items.extended(pairs["item"].combine_chunks())
            if not (truth_users < log.users.size).any():
                raise DienError(
                    "No user of the truth table is in the histories. "
                    "Check that both spell user ids alike."
                )

        with_truth = np.unique(truth_users)
        order = np.argsort(_lottery(users.decode(with_truth)), kind="stable")
        judged = np.sort(with_truth[order[:max_users]])
        kept = np.isin(truth_users, judged)
        truth = Pairs.merge([Pairs(np.searchsorted(judged, truth_users[kept]), truth_items[kept])])
        return cls(
            table=table,
            user_column=layout.user,
            share_read=share,
            histories=log,
            past=np.flatnonzero(is_past),
            users=users,
            items=items,
            judged=judged,
            ends=ends[log.known_users(judged)],
            truth=truth.distinct(),
            users_with_truth=len(with_truth),
        )

    @cached_property
    def statistics(self) -> ItemStatistics:
        return ItemStatistics.count(self.histories, self.items.size, self.past)

    @property
    def query(self) -> Query:
        return Query(self.histories, self.judged, self.ends)

    @property
    def lengths(self) -> Indices:
        """[rows]: the events in each one's past."""
        return self.ends - self.histories.starts[self.histories.known_users(self.judged)]

    @cached_property
    def table_rows(self) -> Indices:
        """[rows of `table`]: whose event each is, as a row here; -1 if that user is not judged."""
        return self.rows_of(canonical_ids(self.table[self.user_column], self.user_column))

    def rows_of(self, user_ids: pa.Array) -> Indices:
        rows = np.full(self.users.size, -1)
        rows[self.judged] = np.arange(len(self.judged))
        return rows[self.users.encode(user_ids)]

    def with_items(self, ids: pa.Array) -> "PastAndFuture":
        """The same, with an index for each of a catalog's items too."""
        return replace(self, items=self.items.extended(ids)[0])


def read_some_users(source: Table, user: str, wanted: Callable[[pa.Array], Mask]) -> pa.Table:
    """The rows whose canonical user id is `wanted`, without ever holding the others."""
    tables = map(plain_table, chain([source.schema.empty_table()], source.batches()))
    return pa.concat_tables(
        table.filter(wanted(canonical_ids(table[user], user))) for table in tables
    )


def _lottery(ids: pa.Array) -> np.ndarray:
    """A number from 0 to 1 for each id, so that every backtest samples the same users."""
    return scramble(hash_ids(ids)) / 2.0**64


def _require_both_sides(is_past: Mask) -> None:
    if is_past.all():
        raise DienError(
            "The histories have no event at or after --as-of, so there is nothing to compare the "
            "lists with. Give the whole log, or an earlier time."
        )
    if not is_past.any():
        raise DienError("The histories have no event before --as-of. Give a later time.")


def _read_truth(source: Table, columns: Columns, wanted: Callable[[pa.Array], Mask]) -> pa.Table:
    """Canonical `user` and `item`. With a label column, only the positives are the truth."""
    user, item = (
        require_column(source.schema, getattr(columns, key), key, source.role)
        for key in ("user_id", "item_id")
    )
    label = find_column(source.schema, columns.label)
    table = read_some_users(source.select([user, item, *filter(None, [label])]), user, wanted)
    if label:
        _log.info("The truth is the rows whose %s is 1.", label)
        table = table.filter(read_labels(table[label], label))
    ids = {"user": canonical_ids(table[user], user), "item": canonical_ids(table[item], item)}
    pairs = pa.table(ids).drop_null()
    if len(pairs) == 0:
        raise DienError("The truth table has no usable row. Check what wrote it.")
    if len(pairs) < len(table):
        _log.warning(f"Skipped {len(table) - len(pairs):,} truth rows without a user or an item.")
    return pairs
