"""A backtest's data: what lists may be made from, and what the users did next."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import lottery
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation._skipped import skipped_events
from dien_batch.retrieval import ItemStatistics, Pairs, Query, Timeline
from dien_batch.scoring import Measure
from dien_batch.tables import (
    EventColumns,
    Histories,
    Indices,
    Mask,
    Table,
    Times,
    Vocabulary,
    canonical_ids,
    example_ids,
    find_column,
    plain_table,
    read_labels,
    require_column,
)

_MAX_EVENTS = 20_000_000  # of a larger log, a sample of the users is read
_log = logging.getLogger(__name__)
IsWanted = Callable[[pa.Array], Mask]
"""Says of canonical user ids which are wanted."""


@dataclass(frozen=True)
class PastAndFuture:
    """A log, cut in two. The judged users are those with a future, and each is a row.

    For audiences they are all users, since choosing one who takes nothing is the usual mistake.
    """

    table: pa.Table
    """The histories as they were given, of all users who were read."""
    user_column: str
    share_read: float
    share_judged: float
    """Of all the users who could be."""
    histories: Histories
    past: Indices
    """The positions of the events that baselines count: before the cut, and not labelled 0."""
    is_cut: bool
    """Whether the truth is the later part of the histories."""
    users: Vocabulary
    items: Vocabulary
    """Those of `histories`, then those that only the truth has."""
    judged: Indices
    """[rows]: indices into `users`."""
    ends: Indices
    """[rows]: where each one's past ends."""
    truth_events: Pairs
    """In no order, and with repeats."""
    truth_times: Times | None
    """Of `truth_events`, if each has one."""
    users_with_truth: int
    unusable: list[Measure]
    """The rows of the histories, and of any truth table, that were skipped."""

    @classmethod
    def read(
        cls, source: Table, truth: Table | None, setup: Setup, max_users: int
    ) -> "PastAndFuture":
        """Without a table of `truth`, that is the histories from --as-of up to --until."""
        features = [name for each in setup.bundles.values() for name in each.encoders.event_columns]
        layout = EventColumns.find(source.schema, setup.columns, source.role, features)
        label = _label_column(source, layout, setup)
        until = setup.until if truth is None else None
        source = source.select([*layout.names, *label]).before(layout.time, setup.clock, until)
        head = source.head()
        share = min(_MAX_EVENTS * len(head) / max(layout.count(head) * source.rows, 1), 1) or 1

        def is_read(ids: pa.Array) -> Mask:
            return lottery(ids) <= share

        table = read_some_users(source, layout.user, is_read)
        log = Histories.read(table, replace(layout, extras=label), setup.clock, until)
        unusable = [skipped_events(log, table, layout)]
        users, items, ends = log.users, log.items, log.starts[1:]
        if setup.as_of:
            ends = log.ends_before(np.arange(users.size), setup.as_of)
        is_past, is_taken = np.arange(len(log.events)) < ends[log.owners], _taken(log)
        if truth is None:
            assert log.times
            later = np.flatnonzero(is_taken & ~is_past)
            _require_both_sides(is_past, later, until)
            truth_users, truth_items = log.owners[later], log.events[later]
            times: Times | None = log.times.take(later)
        else:
            user_ids, item_ids, times, skipped = _read_truth(truth, setup, is_read)
            unusable.append(Measure("skipped_events", skipped, skipped + len(user_ids), truth.role))
            users, truth_users = users.extended(user_ids)
            items, truth_items = items.extended(item_ids)
            if not (truth_users < log.users.size).any():
                raise DienError(
                    f"No user of the truth table, such as {example_ids(user_ids)}, is in the "
                    f"histories, which have {example_ids(log.users.ids)}. "
                    "Check that both spell user ids alike."
                )

        with_truth = np.unique(truth_users)
        pool = np.arange(1, users.size) if setup.options.top_users else with_truth
        order = np.argsort(lottery(users.decode(pool)), kind="stable")
        judged = np.sort(pool[order[:max_users]])
        kept = np.flatnonzero(np.isin(truth_users, judged))
        return cls(
            table=table,
            user_column=layout.user,
            share_read=share,
            share_judged=share * len(judged) / len(pool),
            histories=log,
            past=np.flatnonzero(is_past & is_taken),
            is_cut=truth is None,
            users=users,
            items=items,
            judged=judged,
            ends=ends[log.known_users(judged)],
            truth_events=Pairs(np.searchsorted(judged, truth_users[kept]), truth_items[kept]),
            truth_times=times and times.take(kept),
            users_with_truth=len(with_truth),
            unusable=unusable,
        )

    @cached_property
    def truth(self) -> Pairs:
        """Each row's distinct items."""
        return Pairs.merge([self.truth_events]).distinct()

    @cached_property
    def statistics(self) -> ItemStatistics:
        return ItemStatistics.count(Timeline.in_memory(self.histories), self.items.size, self.past)

    @property
    def query(self) -> Query:
        return Query(self.histories, self.judged, self.ends)

    @property
    def lengths(self) -> Indices:
        """[rows]: the events in each one's past."""
        return self.ends - self.histories.starts[self.histories.known_users(self.judged)]

    @cached_property
    def has_list(self) -> Mask:
        """[rows]: whether the job would have known of the user, and so made a list."""
        if self.is_cut:
            return self.lengths > 0
        return np.isin(np.arange(len(self.judged)), self.table_rows)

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


def read_some_users(source: Table, user: str, is_wanted: IsWanted) -> pa.Table:
    """The rows of the wanted users, without ever holding the others."""
    tables = map(plain_table, chain([source.schema.empty_table()], source.batches()))
    return pa.concat_tables(
        table.filter(is_wanted(canonical_ids(table[user], user))) for table in tables
    )


def _label_column(source: Table, layout: EventColumns, setup: Setup) -> tuple[str, ...]:
    """The histories' column with a label for each event, if they have one."""
    name = find_column(source.schema, setup.columns.label)
    is_per_event = name and pa.types.is_nested(source.schema.field(name).type) == layout.in_lists
    return (name,) if name and is_per_event else ()


def _taken(log: Histories) -> Mask:
    """[events]: all of them, unless they are impressions: then those with label 1."""
    for name, column in log.extras.items():
        with suppress(DienError):  # a column of that name may hold something else, such as a brand
            labels = read_labels(column, name)
            if labels.null_count < len(labels):
                _log.info("Only the events whose %s is 1 count as taken.", name)
                return labels.fill_null(False).to_numpy()
    return np.ones(len(log.events), bool)


def _require_both_sides(is_past: Mask, later: Indices, until: Times | None) -> None:
    if len(later) == 0:
        raise DienError(
            f"The histories have no event at or after --as-of{' and before --until' * bool(until)}"
            ", so there is nothing to compare the lists with. Give the whole log, or an earlier "
            "--as-of."
        )
    if not is_past.any():
        raise DienError("The histories have no event before --as-of. Give a later time.")


def _read_truth(
    source: Table, setup: Setup, is_wanted: IsWanted
) -> tuple[pa.Array, pa.Array, Times | None, int]:
    """Canonical users and items, any times, and how many rows lack an id. With a label column,
    only of the positives.
    """
    columns, until = setup.columns, setup.until
    user, item = (
        require_column(source.schema, getattr(columns, key), key, source.role)
        for key in ("user_id", "item_id")
    )
    label, time = (find_column(source.schema, name) for name in (columns.label, columns.timestamp))
    if until:
        time = require_column(source.schema, columns.timestamp, "timestamp", source.role)
    names = [user, item, *filter(None, [label, time])]
    table = read_some_users(source.select(names), user, is_wanted)
    if label:
        _log.info("The truth is the rows whose %s is 1.", label)
        table = table.filter(read_labels(table[label], label))

    times = None
    with suppress(*[] if until else [DienError]):  # only --until cannot do without them
        times = setup.clock.read(table[time], f"column {time!r} of the truth") if time else None
    users, items = canonical_ids(table[user], user), canonical_ids(table[item], item)
    usable = pc.and_(users.is_valid(), items.is_valid()).to_numpy(zero_copy_only=False)
    is_due = times.before(until) if times and until else True
    kept = np.flatnonzero(usable & is_due)
    if len(kept) == 0:
        raise DienError(
            f"The truth table has no usable row{' before --until' * bool(until)}. "
            "Check what wrote it."
        )
    if skipped := int(np.count_nonzero(~usable & is_due)):
        _log.warning(f"Skipped {skipped:,} truth rows without a user or an item.")
    times = times and times.take(kept)
    times = None if times and times.values.null_count else times
    return users.take(kept), items.take(kept), times, skipped
