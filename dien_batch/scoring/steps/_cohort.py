"""A set of users whose histories are all at hand, and the indices of their ids."""

from dataclasses import replace
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa

from dien_batch.options import Options
from dien_batch.retrieval import Query
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.steps._available import Available
from dien_batch.tables import (
    NO_MOMENT,
    UNKNOWN,
    Clock,
    Encoders,
    EventColumns,
    Histories,
    Indices,
    KeyedTable,
    Mask,
    Rows,
    Times,
    Vocabulary,
    canonical_ids,
    encode_profiles,
    padded_histories,
)


class Cohort:
    """The users who are scored together: one bucket of the Beam job, or everybody in `predict`.

    Ids become indices here, once. `items` starts as the model's catalog, and gives each id that the
    model does not know an index after it, so that such items stay apart until the model is called.
    `users` starts as those of the histories, and grows likewise.
    """

    def __init__(
        self,
        encoders: Encoders,
        options: Options,
        histories: pa.Table,
        profiles: pa.Table | None,
        available: Available | None = None,
    ) -> None:
        self.encoders, self.options, self.available = encoders, options, available
        self.columns = encoders.columns.updated(options.columns, "--column")
        self.clock = Clock(options.time_unit, options.time_zone)

        layout = EventColumns.find(
            histories.schema, self.columns, "histories", encoders.event_columns
        )
        if options.explain and layout.time:  # an explanation gives times as the table has them
            layout = replace(layout, extras=(*layout.extras, layout.time))
        self._user_column = histories[layout.user]
        self.user_type = self._user_column.type
        self.item_type = layout.item_type(histories.schema)
        self.histories = Histories.read(histories, layout, self.clock).indexed_by(encoders.items)
        self.users, self.items = self.histories.users, self.histories.items
        self._events = encoders.encode_events(self.histories)
        self._as_of = self.clock.parse(options.as_of, "--as-of") if options.as_of else None
        self._places = np.empty(0, np.int64)
        self.profiles = None
        if profiles is not None:
            self.profiles = KeyedTable.read(profiles, self.columns, "user_id", "users")
        self.counts = Counts(
            history_rows=len(histories),
            events=len(self.histories.events),
            skipped_events=self.histories.skipped,
            unknown_item_events=self.count_unknown(self.histories.events),
            padded_users=padded_histories(
                self.histories, encoders.max_history, encoders.items.size
            ),
            users_with_events=len(self.histories.users.ids),
        )
        if encoders.event:
            self.counts.add_values(encoders.count_unknown(event=self._events["features"]))
        self._rows_done = 0
        self._asked: list[Indices] = []
        self._warm: list[Indices] = []

    def encode_users(self, ids: pa.Array) -> Indices:
        self.users, indices = self.users.extended(ids)
        return indices

    def encode_items(self, ids: pa.Array) -> Indices:
        self.items, indices = self.items.extended(ids)
        return indices

    def places_in_available(self, items: Indices) -> Indices:
        """Each item's index in `available`, or UNKNOWN."""
        assert self.available
        if len(self._places) < self.items.size:
            self._places = self.items.translation_to(self.available.items)
        return self._places[items]

    @cached_property
    def eligible(self) -> Mask:
        """[the model's items]: those that a list may hold, if the job makes the candidates."""
        items = np.arange(self.encoders.items.size)
        return (self.places_in_available(items) if self.available else items) != UNKNOWN

    def everybody(self) -> Indices:
        """Each user of the histories table, even one without a usable event, in order of id."""
        return self.encode_users(Vocabulary.of(canonical_ids(self._user_column, "user_id")).ids)

    def rows(self, users: Indices, items: Indices, context: Indices, times: Times | None) -> Rows:
        """Join pairs with each user's profile, and with their events before the cut-off."""
        histories = self.histories
        owners = histories.known_users(np.arange(self.users.size))
        ends = histories.starts[owners + 1]
        if self._as_of:
            ends = histories.ends_before(owners, self._as_of)
        ends, owners = ends[users], owners[users]
        if times:
            ends = np.minimum(ends, histories.ends_before(owners, times))
        return Rows(
            events=self._events,
            users=users,
            ends=ends,
            lengths=np.minimum(ends - histories.starts[owners], self.encoders.max_history),
            items=items,
            profile=encode_profiles(self.encoders.profile, self.profiles, self.users)[users],
            context=context,
            moments=self._moments(len(users), times),
            item_ids=self.items,
        )

    def _moments(self, rows: int, times: Times | None) -> np.ndarray | None:
        """Each row's moment of scoring is its cut-off: the earlier one, if it has two."""
        timing = self.encoders.timing
        if timing is None:
            return None
        cutoffs = [timing.read(cutoff) for cutoff in (times, self._as_of) if cutoff]
        return np.broadcast_to(reduce(np.minimum, cutoffs) if cutoffs else NO_MOMENT, rows)

    def query(self, rows: Rows) -> Query:
        """What to retrieve items with, for these rows' users and histories."""
        return Query(
            self.histories, rows.users, rows.ends, self.eligible, self.options.exclude_seen
        )

    def count_unknown(self, items: Indices) -> int:
        return int(np.count_nonzero(items >= self.encoders.items.size))

    def count_read(self, rows: Rows, rejected: pa.Table | None) -> None:
        self._rows_done = self.counts.rows_read
        self.counts.rows_read += len(rows)
        self.counts.unknown_item_rows += self.count_unknown(rows.items)
        if rejected is not None:
            self.counts.add_rejected(reasons=rejected.columns[-1])
        self._asked.append(_distinct(rows.users))
        self._warm.append(_distinct(rows.users[rows.lengths > 0]))
        self.counts.add_values(self.encoders.count_unknown(context=rows.context))

    def share_done(self, given_rows: int | None) -> float:
        """Of the given rows, or else of the users, up to the batch that is being scored."""
        if given_rows is None:
            return sum(map(len, self._asked[:-1])) / self.users.size
        return self._rows_done / max(given_rows, 1)

    def count_users(self) -> None:
        """After the last batch, since one user may be in several."""
        users, warm = (_distinct(np.concatenate(each)) for each in (self._asked, self._warm))
        self.counts.users, self.counts.cold_users = len(users), len(users) - len(warm)
        profiles = encode_profiles(self.encoders.profile, self.profiles, self.users)
        self.counts.add_values(self.encoders.count_unknown(profile=profiles[users]))
        if self.profiles:
            has_profile = np.isin(users, self.users.encode(self.profiles.ids))
            self.counts.users_without_profile = int(np.count_nonzero(~has_profile))


def _distinct(users: Indices) -> Indices:
    """As `np.unique`, which is far slower for such dense indices."""
    return np.flatnonzero(np.bincount(users))
