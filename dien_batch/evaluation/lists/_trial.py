"""A backtest's data: the log, and the lists that the jobs would have been asked for."""

import logging
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import PRESETS
from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._queries import Queries, visitors
from dien_batch.evaluation._setup import Setup
from dien_batch.refreshing import with_admitted_items
from dien_batch.replay import Log, fit_recipe, read_times, with_positives, without_stray_times
from dien_batch.retrieval import ItemStatistics, Pairs
from dien_batch.scoring import Bundle, Measure, skipped_events
from dien_batch.tables import (
    NO_AS_OF,
    Encoders,
    EventColumns,
    Indices,
    Mask,
    Scratch,
    ShardedHistories,
    Table,
    Times,
    Timing,
    Vocabulary,
    canonical_ids,
    empty_table,
    example_ids,
    find_column,
    plain_table,
    read_labels,
    require_column,
    slices,
    where,
)

_MOST_REFRESHES = 200  # of a backtest of next events
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """Only users with a history are judged, since a job makes no list for any other.

    For audiences they are all such users: choosing one who takes nothing is the usual mistake.
    """

    source: Table
    """The histories, with the columns that any model needs."""
    log: Log
    """By the baselines' recipe, whose period is the one that is played."""
    items: Vocabulary
    """The log's, and then any others that are named."""
    queries: Queries
    bundles: Mapping[str, Bundle]
    """As in `Setup`."""
    is_replayed: bool
    """Whether the bundles are refreshed at each cut-off. With a table of truth they are not."""
    start: float
    """The first cut-off."""
    truth_events: Pairs
    """The targets in no order, and from a table of truth with their repeats."""
    truth_times: Times | None
    """Of `truth_events` from a table of truth, or else the first and the last."""
    users_with_truth: int
    share_judged: float
    """Of the users who could be."""
    share_known: float
    """Of those who came in a period, the share who had a history when it began."""
    doubts: list[str]
    """Why a job would refuse these tables: too many unusable rows, or another kind of log."""

    @classmethod
    def read(cls, source: Table, truth: Table | None, setup: Setup, max_users: int) -> "Trial":
        """Without a table of `truth`, that is the histories from --as-of up to --until."""
        models = [each.encoders for each in setup.bundles.values()]
        extras = [
            x for each in models for x in (*each.event_columns, *each.spec.recipe.target_weights)
        ]
        layout = EventColumns.find(source.schema, setup.columns, source.role, extras)
        label = find_column(source.schema, setup.columns.label)
        if label and pa.types.is_nested(source.schema.field(label).type) == layout.in_lists:
            layout = replace(layout, extras=(*layout.extras, label))
        of_model = setup.model.encoders.layout(source.schema, setup.columns, source.role)
        marks = of_model.must_be_clicked
        layout = replace(layout, extras=(*layout.extras, *marks), must_be_clicked=marks)
        source = source.select(layout.names)
        log = _read_log(source, layout, setup, setup.until if truth is None else None)
        histories, unusable = log.histories, [skipped_events(log.histories, source, layout)]
        items, start, is_audience = histories.items, log.end, bool(setup.options.top_users)

        if truth is None:
            assert setup.as_of
            start = _start(log, setup.as_of, setup.until)
            with_truth = visitors(log, start, np.inf)
            first = int(log.events.times.searchsorted(log.known_at(np.array(start))))
            bounds = log.events.positions[[first, -1]]
            times = histories.times and histories.times.take(bounds)
        else:
            user_ids, item_ids, times, skipped = _read_truth(truth, setup)
            unusable.append(Measure("skipped_events", skipped, skipped + len(user_ids), truth.role))
            users, truth_users = histories.users.extended(user_ids)
            items, truth_items = items.extended(item_ids)
            with_truth = np.unique(truth_users[truth_users < histories.users.size])
            if len(with_truth) == 0:
                raise DienError(
                    f"No user of the truth table, such as {example_ids(user_ids)}, is in the "
                    f"histories, which have {example_ids(histories.users.ids)}. "
                    "Check that both spell user ids alike."
                )
        pool = np.arange(1, histories.users.size) if is_audience else with_truth
        judged = np.sort(pool[hash_sample(histories.users.decode(pool), max_users)])

        if truth is None:
            queries, share_known = _replayed(log, start, judged, is_audience)
            events = queries.targets
        else:
            kept = np.flatnonzero(np.isin(truth_users, judged))
            events = Pairs(judged.searchsorted(truth_users[kept]), truth_items[kept])
            times = times and times.take(kept)
            targets, ones = Pairs.merge([events]).distinct(), np.ones(len(judged))
            own = judged, histories.starts[judged + 1], ones * NO_AS_OF, ones * start
            queries = Queries(*own, targets, np.ones(len(targets.rows)))
            share_known = len(with_truth) / (len(with_truth) + users.size - histories.users.size)
        if setup.options.exclude_seen:
            queries = queries.without_seen(log)
        shares = len(judged) / len(pool), share_known
        played = source, log, items, queries, setup.bundles, truth is None, start
        # A model that keeps the clicks itself is rightly given more than it was trained on.
        doubts = [] if of_model.clicked else setup.doubt_log("model", histories, layout)
        doubts = setup.doubt_skipped(*unusable) + doubts
        return cls(*played, events, times, len(with_truth), *shares, doubts)

    @cached_property
    def encoders(self) -> dict[str, Encoders]:
        """Each model's, with the items that the refreshes up to the last cut-off would admit."""
        encoders, last = {}, self.queries.cut_offs.max()
        for name, bundle in self.bundles.items():
            encoders[name] = bundle.encoders
            if self.is_replayed and bundle.can_refresh:
                assert bundle.retriever
                counters = bundle.retriever.statistics.counters
                assert counters
                encoders[name] = with_admitted_items(bundle.encoders, counters, self.log, last)
        return encoders

    @cached_property
    def statistics(self) -> ItemStatistics:
        """The baselines', at the first cut-off."""
        return ItemStatistics.count(self.log, self.items, self.start)

    @cached_property
    def lengths(self) -> Indices:
        """[queries]: the events in each one's history."""
        return self.queries.ends - self.log.histories.starts[self.queries.users]

    @cached_property
    def judged_users(self) -> Vocabulary:
        return Vocabulary(self.log.histories.users.decode(np.unique(self.queries.users)))

    def of_judged_users(self, source: Table) -> pa.Table:
        """The rows of a table whose first column is the user, without ever holding the others."""
        tables = map(plain_table, chain([empty_table(source.schema)], source.batches()))
        name = source.schema.names[0]
        return pa.concat_tables(
            table.filter(self.judged_users.encode(canonical_ids(table[name], name)) > 0)
            for table in tables
        )

    def with_items(self, ids: pa.Array) -> "Trial":
        """The same, with an index for each of a catalog's items too."""
        return replace(self, items=self.items.extended(ids)[0])


def _read_log(source: Table, layout: EventColumns, setup: Setup, until: Times | None) -> Log:
    scratch, encoders, clock = Scratch(tempfile.gettempdir()), setup.model.encoders, setup.clock
    histories = without_stray_times(
        lambda end: ShardedHistories.of_table(source, layout, clock, end, scratch),
        lambda histories: histories.times,
        until,
        scratch,
    )
    if len(histories.events) == 0:
        raise DienError(
            f"The histories have no usable event{' before --until' * bool(until)}. Check the table."
        )
    # A job's cut-off is a time, so the events of one time are one basket, whatever breaks ties.
    histories = replace(histories, tiebreaks=None, positive=_clicked(histories, setup))
    histories = with_positives(histories, encoders.spec.recipe.target_weights, scratch)
    timing = encoders.spec.timing or Timing.fit(histories.sample(), clock)
    times = read_times(histories.times, len(histories.events), timing, scratch)
    config = PRESETS["default"].updated(
        {"training": {"scored_every": setup.scored_every}}, "the options"
    )
    # A model that was stored before recipes has other half-lives, and may have no period.
    own = encoders.spec.recipe if encoders.spec.recipe.daily_repeats else None
    recipe = fit_recipe(histories, times, timing, clock, config, own)
    kept = {"target_weights"} | ({"scored_every"} if setup.scored_every is None else set())
    changes = encoders.spec.recipe.model_dump(include=kept, exclude_none=True) | {
        "pair_half_life": None
    }
    return Log(histories, times, timing, recipe.model_copy(update=changes), scratch)


def _clicked(histories: ShardedHistories, setup: Setup) -> Mask | None:
    """[events]: if they are impressions, those with label 1."""
    if name := find_column(pa.table(histories.extras).schema, setup.columns.label):
        column = histories.extras[name]
        with suppress(DienError):  # a column of that name may hold something else, such as a brand
            labels = (read_labels(column[part], name) for part in slices(len(column)))
            clicked = histories.scratch.array(x.fill_null(False).to_numpy() for x in labels)
            if column.null_count < len(column):
                _log.info("Only the events whose %s is 1 are positives.", name)
                return clicked
    return None


def _start(log: Log, as_of: Times, until: Times | None) -> float:
    """--as-of on the log's scale, if the log has events on both sides of it."""
    histories = log.histories
    ends = histories.ends_before(np.arange(histories.users.size), as_of)
    start = float(read_times(as_of, 1, log.timing, Scratch())[0])
    if log.end < log.known_at(np.array(start)):
        raise DienError(
            f"The histories have no event at or after --as-of{' and before --until' * bool(until)}"
            ", so there is nothing to compare the lists with. Give the whole log, or an earlier "
            "--as-of."
        )
    if (ends == histories.starts[:-1]).all():
        raise DienError("The histories have no event before --as-of. Give a later time.")
    return start


def _replayed(log: Log, start: float, judged: Indices, is_audience: bool) -> tuple[Queries, float]:
    """The queries of these users from `start` on, and `Trial.share_known`."""
    histories, period = log.histories, log.recipe.scored_every
    is_judged = np.bincount(judged, minlength=histories.users.size) > 0
    if not (period or is_audience):
        chosen = (
            log.counted[x] & (log.times[x] >= start) & is_judged[histories.owners[x]]
            for x in log.spans
        )
        return Queries.of_next_events(log, np.concatenate(list(where(chosen))), _MOST_REFRESHES), 1

    period = period or 2 * (log.end - start)
    cut_offs = start + period * np.arange((log.end - log.recipe.resolution - start) // period + 1)

    def choose(users: Indices) -> Indices:
        return judged if is_audience else users[is_judged[users]]

    queries = Queries.at_cut_offs(log, cut_offs, period, choose=choose)
    came = sum(is_judged[visitors(log, each, each + period)].sum() for each in cut_offs)
    return queries, np.count_nonzero(queries.sizes) / max(came, 1)


def _read_truth(source: Table, setup: Setup) -> tuple[pa.Array, pa.Array, Times | None, int]:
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
    table = plain_table(source.select(names).read())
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
