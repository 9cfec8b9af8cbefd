"""The data of a backtest of lists: the log, the queries to replay, and their targets."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._queries import Queries, active_users
from dien_batch.evaluation._setup import Setup
from dien_batch.options import BacktestOptions
from dien_batch.refreshing import with_admitted_items
from dien_batch.replay import Log, fit_recipe, read_times, with_positives, without_stray_times
from dien_batch.retrieval import ItemStatistics, Pairs
from dien_batch.scoring import (
    Available,
    Measure,
    available_with_model_features,
    check_catalog,
    open_available,
    skipped_events,
)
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
    slices,
    where,
)

_MAX_REFRESHES = 200  # under --scored-every 0. Each costs a pass over the catalog
_log = logging.getLogger(__name__)


class ListData:
    """All the tables of the flags, read for the users who are judged.

    Those are users with a history, since a job makes no list for any other. For lists they must
    also have a target. For audiences they need not, since choosing one who does nothing is a miss.
    """

    log: Log
    """Read by the baselines' recipe, whose period is the one that is replayed."""
    items: Vocabulary
    """The log's items, and then any others that the model, the truth or --lists names."""
    start: float
    """The first cut-off."""
    queries: Queries
    truth_events: Pairs
    """The targets in no order. From --truth, with their repeats."""
    truth_times: Times | None
    """From --truth, those of `truth_events`. Otherwise, only the first and the last."""
    users_with_truth: int
    share_judged: float
    """The share of the users that --max-users keeps."""
    share_with_history: float
    """Of the users who were active in a period, the share who had a history when it began."""

    def __init__(self, setup: Setup, flags: BacktestOptions) -> None:
        self._setup, self._max_users = setup, flags.max_users
        self.layout, self.filters_clicks = _layout(flags.histories, setup)
        source = flags.histories.select(self.layout.names)
        self.log = _read_log(source, self.layout, setup)
        histories = self.log.histories
        self.items = histories.items
        self.unusable = [skipped_events(histories, source, self.layout)]
        if setup.as_of:
            self._split_log(setup.as_of)
        else:
            self._read_truth(flags.truth)
        if setup.options.exclude_seen:
            self.queries = self.queries.without_seen(self.log)
        if not self.queries.sizes.any():
            raise DienError(
                "No user has events both before and after a cut-off, so no list can be judged. "
                "For anonymous sessions, give --scored-every 0."
                if self.share_with_history < 0.5
                else "Users went on only to items that they had seen. Drop --exclude-seen."
            )
        self.lengths = self.queries.ends - histories.starts[self.queries.users]
        """[queries]: the number of events in each one's history."""
        self.judged_users = Vocabulary(histories.users.decode(np.unique(self.queries.users)))

        self.items = self.items.extended(setup.encoders.items.ids)[0]
        self.exclude = flags.exclude and self._read_pairs(flags.exclude)
        self.given = flags.lists and self._read_pairs(flags.lists)
        if self.given is not None:
            ids = canonical_ids(self.given.column(1), self.given.column_names[1])
            self.items = self.items.extended(ids)[0]
        self.encoders = {name: self._refreshed_encoders(name) for name in setup.bundles}
        self.available = self._read_available(flags.available)
        self.listable = self.available.offered[self.items.translation_to(self.available.items)]
        """[items]: those that a list may hold."""
        self.events = self.of_judged_users(source)
        self.statistics = ItemStatistics.count(self.log, self.items, self.start)
        """What the baselines know at the first cut-off."""

    def of_judged_users(self, source: Table) -> pa.Table:
        """The rows of a table whose first column is the user, without ever holding the others."""
        tables = map(plain_table, chain([empty_table(source.schema)], source.batches()))
        name = source.schema.names[0]
        return pa.concat_tables(
            table.filter(self.judged_users.encode(canonical_ids(table[name], name)) > 0)
            for table in tables
        )

    def _choose_users(self, with_truth: Indices) -> Indices:
        """The sorted users to judge, from those who have any truth."""
        users = self.log.histories.users
        pool = np.arange(1, users.size) if self._setup.options.top_users else with_truth
        judged = np.sort(pool[hash_sample(users.decode(pool), self._max_users)])
        self.users_with_truth, self.share_judged = len(with_truth), len(judged) / len(pool)
        return judged

    def _split_log(self, as_of: Times) -> None:
        """The truth is the log from --as-of on, with a job at each cut-off or before each event."""
        log, histories, period = self.log, self.log.histories, self.log.recipe.scored_every
        ends = histories.ends_before(np.arange(histories.users.size), as_of)
        self.start = start = float(read_times(as_of, 1, log.timing, Scratch())[0])
        first = int(log.events.times.searchsorted(log.known_at(np.array(start))))
        if first == len(log.events.times):
            until = " and before --until" if self._setup.until else ""
            raise DienError(
                f"The histories have no event at or after --as-of{until}, so there is nothing to "
                "compare the lists with. Give the whole log, or an earlier --as-of."
            )
        if (ends == histories.starts[:-1]).all():
            raise DienError("The histories have no event before --as-of. Give a later time.")
        judged = self._choose_users(active_users(log, start, np.inf))
        is_judged = np.bincount(judged, minlength=histories.users.size) > 0
        is_audience = bool(self._setup.options.top_users)

        def choose(active: Indices) -> Indices:
            return judged if is_audience else active[is_judged[active]]

        if period or is_audience:
            period = period or 2 * (log.end - start)  # one job, for all the rest of the log
            jobs = (log.end - log.recipe.resolution - start) // period + 1
            cut_offs = start + period * np.arange(jobs)
            self.queries = Queries.at_cut_offs(log, cut_offs, period, choose=choose)
            active = sum(is_judged[active_users(log, x, x + period)].sum() for x in cut_offs)
            self.share_with_history = np.count_nonzero(self.queries.sizes) / max(active, 1)
        else:
            is_target = (
                log.counted[x] & (log.times[x] >= start) & is_judged[histories.owners[x]]
                for x in log.spans
            )
            events = np.concatenate(list(where(is_target)))
            self.queries = Queries.of_next_events(log, events, _MAX_REFRESHES)
            self.share_with_history = 1
        self.truth_events, bounds = self.queries.targets, log.events.positions[[first, -1]]
        self.truth_times = histories.times and histories.times.take(bounds)

    def _read_truth(self, source: Table) -> None:
        """The truth is a table of its own, and each user gets one list from all their history."""
        histories, self.start = self.log.histories, self.log.end
        user_ids, item_ids, times, unusable = _truth_rows(source, self._setup)
        self.unusable.append(unusable)
        everybody, users = histories.users.extended(user_ids)
        self.items, items = self.items.extended(item_ids)
        with_truth = np.unique(users[users < histories.users.size])
        if len(with_truth) == 0:
            raise DienError(
                f"No user of the truth table, such as {example_ids(user_ids)}, is in the "
                f"histories, which have {example_ids(histories.users.ids)}. "
                "Check that both spell user ids alike."
            )
        without_history = everybody.size - histories.users.size
        self.share_with_history = len(with_truth) / (len(with_truth) + without_history)

        judged = self._choose_users(with_truth)
        kept = np.flatnonzero(np.isin(users, judged))
        self.truth_events = Pairs(judged.searchsorted(users[kept]), items[kept])
        self.truth_times = times and times.take(kept)
        targets, ends = Pairs.merge([self.truth_events]).distinct(), histories.starts[judged + 1]
        as_of, cut_offs = np.full(len(judged), NO_AS_OF), np.full(len(judged), self.start)
        self.queries = Queries(judged, ends, as_of, cut_offs, targets, np.ones(len(targets.rows)))

    def _read_pairs(self, source: Table) -> pa.Table:
        """The judged users' rows of --exclude or --lists: user, item, and any rank and time."""
        setup, is_lists = self._setup, source.role == "lists"
        names = setup.require_columns(source, "user_id", "item_id", *(["rank"] if is_lists else []))
        if is_lists and (time := find_column(source.schema, setup.columns.timestamp)):
            names.append(time)
        source = source.select(names)
        for name, known in zip(names[:2], (self.log.histories.users, self.items), strict=True):
            columns = (canonical_ids(batch[name], name) for batch in source.batches())
            if not any(known.encode(ids).any() for ids in columns) and (source.rows or is_lists):
                raise DienError(
                    f"No {name} of the {source.role} table, such as "
                    f"{example_ids(canonical_ids(source.head()[name], name))}, is in the "
                    f"histories, which have {example_ids(known.ids)}. "
                    "Check that both spell ids alike."
                )
        return self.of_judged_users(source)

    def _refreshed_encoders(self, name: str) -> Encoders:
        """A model's, with the items that the refreshes up to the last cut-off would admit."""
        bundle, last = self._setup.bundles[name], self.queries.cut_offs.max()
        counters = bundle.retriever and bundle.retriever.statistics.counters
        if not (self._setup.as_of and bundle.can_refresh and counters):
            return bundle.encoders
        return with_admitted_items(bundle.encoders, counters, self.log, last)

    def _read_available(self, source: Table | None) -> Available:
        """--available, or else the items that are not retired; in both cases within `_catalog`."""
        setup, catalog = self._setup, self._catalog()
        options, columns = setup.options, setup.columns
        if source is None:
            for encoders in (bundle.encoders for bundle in setup.bundles.values()):
                catalog[self.items.encode(encoders.items.decode(encoders.retired))] = False
            table = pa.table({columns.item_id: self.items.decode(np.flatnonzero(catalog))})
        else:
            table = open_available(source, columns, options).read()
        available = Available.read(table, columns, options)
        available = available_with_model_features(available, setup.encoders, options)
        retriever = setup.bundles["model"].retriever
        check_catalog(self.encoders["model"], retriever, options, available if source else None)
        return available.where(catalog[available.items.translation_to(self.items)])

    def _catalog(self) -> Mask:
        """[items]: those that the model knows, or that have an event before the last cut-off.

        Two models get only the items that both know, or a larger catalog would look like a lead.
        """
        has_event = np.zeros(self.items.size, bool)
        for part in self.log.events.between(-np.inf, self.queries.cut_offs.max()).parts():
            has_event[part.items] = True
        known = {name: self.items.translation_to(x.items) > 0 for name, x in self.encoders.items()}
        for name, is_known in known.items():
            if not (is_known & has_event).any():
                raise DienError(
                    f"--{name} knows no item of the histories, which have "
                    f"{example_ids(self.log.histories.items.ids)} where the model has "
                    f"{example_ids(self.encoders[name].items.ids)}. "
                    "Check that they spell item ids as in training."
                )
        if "against" not in known:
            return known["model"] | (has_event & (not self._setup.options.reject_unknown_items))
        if not (known["model"] & known["against"]).any():
            raise DienError("--model and --against have no item in common. Check the two bundles.")
        return known["model"] & known["against"]


def _layout(source: Table, setup: Setup) -> tuple[EventColumns, bool]:
    """The columns that any method needs, and whether the model reads only the clicked events."""
    schema, models = source.schema, [each.encoders for each in setup.bundles.values()]
    extras = [x for each in models for x in (*each.event_columns, *each.spec.recipe.target_weights)]
    layout = EventColumns.find(schema, setup.columns, source.role, extras)
    label = find_column(schema, setup.columns.label)
    if label and pa.types.is_nested(schema.field(label).type) == layout.in_lists:
        layout = replace(layout, extras=(*layout.extras, label))
    of_model = setup.encoders.layout(schema, setup.columns, source.role)
    marks = of_model.must_be_clicked
    layout = replace(layout, extras=(*layout.extras, *marks), must_be_clicked=marks)
    return layout, bool(of_model.clicked)


def _read_log(source: Table, layout: EventColumns, setup: Setup) -> Log:
    """Sorted once, on disk. With --truth, --until ends that table and not the log."""
    scratch, clock = Scratch(tempfile.gettempdir()), setup.clock
    trained, until = setup.encoders.spec.recipe, setup.until if setup.as_of else None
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
    histories = with_positives(histories, trained.target_weights, scratch)
    timing = setup.encoders.spec.timing or Timing.fit(histories.sample(), clock)
    times = read_times(histories.times, len(histories.events), timing, scratch)
    # A model that was stored before recipes has other half-lives, and may have no period.
    inherited = trained if trained.daily_repeats else None
    recipe = fit_recipe(histories, times, timing, clock, setup.config, inherited)
    changes = {"target_weights": trained.target_weights, "pair_half_life": None}
    if setup.config.training.period is None and trained.scored_every is not None:
        recipe = recipe.model_copy(update={"scored_every": trained.scored_every})
    return Log(histories, times, timing, recipe.model_copy(update=changes), scratch)


def _clicked(histories: ShardedHistories, setup: Setup) -> Mask | None:
    """[events]: those with label 1, if the events are impressions."""
    if name := find_column(pa.table(histories.extras).schema, setup.columns.label):
        column = histories.extras[name]
        with suppress(DienError):  # a column of that name may hold something else, such as a brand
            labels = (read_labels(column[part], name) for part in slices(len(column)))
            clicked = histories.scratch.array(x.fill_null(False).to_numpy() for x in labels)
            if column.null_count < len(column):
                _log.info("Only the events whose %s is 1 are positives.", name)
                return clicked
    return None


def _truth_rows(source: Table, setup: Setup) -> tuple[pa.Array, pa.Array, Times | None, Measure]:
    """The users, items and any times of the positives before --until, and how many lack an id."""
    columns, until = setup.columns, setup.until
    user, item = setup.require_columns(source, "user_id", "item_id")
    if until:
        setup.require_columns(source, "timestamp")
    label, time = (find_column(source.schema, name) for name in (columns.label, columns.timestamp))
    table = plain_table(source.select([user, item, *filter(None, [label, time])]).read())
    if label:
        _log.info("The truth is the rows whose %s is 1.", label)
        table = table.filter(read_labels(table[label], label))

    times = None
    with suppress(*[] if until else [DienError]):  # only --until cannot do without the times
        times = setup.read_times(table, time, "truth") if time else None
    users, items = canonical_ids(table[user], user), canonical_ids(table[item], item)
    usable = pc.and_(users.is_valid(), items.is_valid()).to_numpy(zero_copy_only=False)
    in_range = times.before(until) if times and until else True
    kept = np.flatnonzero(usable & in_range)
    if len(kept) == 0:
        raise DienError(
            f"The truth table has no usable row{' before --until' * bool(until)}. "
            "Check what wrote it."
        )
    if skipped := int(np.count_nonzero(~usable & in_range)):
        _log.warning(f"Skipped {skipped:,} truth rows without a user or an item.")
    times = times and times.take(kept)
    times = None if times and times.values.null_count else times
    unusable = Measure("skipped_events", skipped, skipped + len(kept), source.role)
    return users.take(kept), items.take(kept), times, unusable
