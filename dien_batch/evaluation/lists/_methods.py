"""Each method's lists. The models and the baselines go through the job's own steps and rules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._queries import split_by
from dien_batch.evaluation._setup import Setup, on_all_cores
from dien_batch.evaluation.lists._baselines import Baselines
from dien_batch.evaluation.lists._data import ListData
from dien_batch.options import Options
from dien_batch.replay import Log, read_times
from dien_batch.retrieval import ItemStatistics, Pairs
from dien_batch.scoring import (
    Cohort,
    activity,
    in_groups,
    list_numbers,
    make_lists,
    open_engine,
    open_users,
    query_for,
    users_by_store,
)
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    FeatureSpec,
    Indices,
    KeyedTable,
    Rows,
    Scratch,
    canonical_ids,
    example_ids,
    expand_groups,
    positions_in_groups,
)

_LISTS_AT_ONCE = 2000
_FITTED_LENGTH = 10  # of the lists that the baselines of audiences are fitted on


class _Entries(NamedTuple):
    """Three arrays [entries] of a method's lists. A higher priority comes earlier in its list."""

    rows: Indices
    items: Indices
    priorities: np.ndarray


_Steps = Iterable[tuple[ItemStatistics | None, Indices]]
"""For each cut-off, the refreshed statistics, if any, and the numbers of its queries."""
_Parts = Iterable[tuple[str, _Entries]]
"""Entries by method. Their `rows` are the `list_numbers` of the rows that were asked for."""


class ListMaker:
    """Lists are `Pairs` of a query and an item. Audiences are pairs of an audience and a query."""

    def __init__(self, setup: Setup, data: ListData) -> None:
        self._setup, self._data, options, available = setup, data, setup.options, data.available
        self.k = options.top_k or math.ceil((options.top_users or 0) * data.share_judged)
        """The length of a list. An audience shrinks in proportion to the sample of users."""
        self._cut_offs = np.unique(data.queries.cut_offs, return_inverse=True)[1]
        profiles = None
        if available.by:
            table = self._profiles(setup.encoders)
            profiles = KeyedTable.read(table, setup.columns, "user_id", "users")
        self._stores = available.stores_of(data.log.histories.users, profiles)[data.queries.users]
        if available.by and not self._stores.any():
            raise DienError(
                f"No user has a {available.by!r} that is in the available table, which has "
                f"{example_ids(available.stores.ids)}. Check that the users table spells "
                "its values alike, and its ids as the histories do."
            )

    def of_model(self, name: str) -> Pairs:
        """With its bundle refreshed at each cut-off. With --truth, the bundle stays as it is."""
        setup, data, bundle = self._setup, self._data, self._setup.bundles[name]
        engine, encoders = open_engine(bundle, setup.hardware), data.encoders[name]
        to_data = encoders.items.translation_to(data.items)

        def make(statistics: ItemStatistics | None, cohort: Cohort, asked: Rows) -> _Parts:
            # `encoders` has the items of all the refreshes. A new one waits for its first event.
            listable = np.arange(encoders.items.size) < bundle.encoders.items.size
            refreshed = engine
            if statistics:
                listable |= statistics.counts > 0
                refreshed = engine.with_statistics(statistics, encoders)
            lists = make_lists(refreshed, cohort.listing_only(listable), asked)
            assert lists.priority is not None
            entries = list_numbers(lists.rows), to_data[lists.rows.items], lists.priority
            yield name, _Entries(*(each[listable[lists.rows.items]] for each in entries))

        steps: _Steps = ((None, rows) for rows in split_by(data.queries.cut_offs))
        if setup.as_of and bundle.can_refresh and engine.retriever:
            histories = data.log.histories
            if not encoders.spec.reads_only_clicks:  # it counts all impressions, clicked or not
                histories = replace(histories, positive=None)
            log = Log.for_model(histories, encoders, data.log.scratch)
            steps = data.queries.replay(engine.retriever.statistics.reindexed(encoders.items), log)
        return self._replay(encoders, setup.options_of(name), steps, make)[name]

    def of_baselines(self) -> dict[str, Pairs]:
        """They know every item with an event before the cut-off, whether or not a model does."""
        data, log, model = self._data, self._data.log, self._setup.encoders
        columns = model.spec.columns
        options = self._setup.options.model_copy(update={"context": {}})
        features = [x[data.items.translation_to(model.items)] for x in model.item_features]
        k = options.top_k or _FITTED_LENGTH
        is_split_by_time = self._setup.as_of or (log.recipe.scored_every and data.truth_times)
        before = data.start if is_split_by_time else None
        baselines = Baselines.fit(log, data.items, features, before, k, options.exclude_seen)

        def make(statistics: ItemStatistics | None, cohort: Cohort, asked: Rows) -> _Parts:
            assert statistics
            cohort = cohort.listing_only(np.ones(data.items.size, bool))
            for users in users_by_store(cohort, asked):
                stock = cohort.stock(users.users)
                if options.top_k:
                    lists = baselines.lists(statistics, query_for(cohort, users), k, stock.caps)
                    for name, (rows, items) in lists.items():
                        yield name, _Entries(list_numbers(users)[rows], items, np.zeros(len(rows)))
                    continue
                # An audience is ranked by a pair's value times the activity of its user.
                for some in in_groups(users, int(stock.eligible.sum())):
                    (rows, items), values = baselines.values(statistics, query_for(cohort, some))
                    events = activity(cohort, some, statistics.counters)[rows]
                    for name, value in values.items():
                        yield name, _Entries(list_numbers(some)[rows], items, value * events)

        # With any basket size above 1, the events of one time are a set, as in the log.
        spec = FeatureSpec(columns, 1, timing=log.timing, basket_size=2, recipe=log.recipe)
        steps = data.queries.replay(data.statistics, log)
        return self._replay(Encoders(spec, data.items), options, steps, make)

    def of_table(self, table: pa.Table) -> Pairs:
        """--lists, to which no rule is applied. If they have times, a query gets its user's latest
        list up to the cut-off. If not, a user has the same list at every cut-off.
        """
        data, queries = self._data, self._data.queries
        user, item, rank, *time = table.column_names
        try:
            ranks = table[rank].cast(pa.float64()).fill_null(np.nan).to_numpy()
        except pa.ArrowException:
            ranks = np.full(len(table), np.nan)
        if np.isnan(ranks).any():
            raise DienError(f"Column {rank!r} of the lists table must have a number in every row.")
        users = data.log.histories.users.encode(canonical_ids(table[user], user))
        made_at, asked_at = np.zeros(len(table)), np.zeros(len(queries))
        if time and self._setup.as_of:
            times = self._setup.read_times(table, time[0], "lists table")
            if times.values.null_count:
                raise DienError(
                    f"Column {time[0]!r} of the lists table must have a time in every row."
                )
            made_at, asked_at = read_times(times, 0, data.log.timing, Scratch()), queries.as_of
        # Complex numbers sort by their real part first, so these are by user and then by time.
        keys, numbers = np.unique(users + 1j * made_at, return_inverse=True)
        latest = keys.searchsorted(queries.users + 1j * asked_at, "right") - 1
        latest[np.append(keys.real, UNKNOWN)[latest] != queries.users] = -1
        pairs = Pairs(numbers, data.items.encode(canonical_ids(table[item], item)))
        pairs = pairs.where(np.argsort(ranks, kind="stable"))
        pairs = pairs.where(pairs.items != UNKNOWN).distinct()
        entries = _Entries(*pairs, -np.arange(len(pairs.rows), dtype=float))
        return self._as_pairs(self._top_k([_for_queries(entries, latest, np.arange(len(latest)))]))

    def boosts(self, targets: Pairs) -> np.ndarray | None:
        """[targets]: with --boost, each item's boost in its user's store, or 0 if not stocked."""
        available = self._data.available
        if available.boosts is None:
            return None
        places = self._data.items.translation_to(available.items)[targets.items]
        return available.boosts[available.offers(self._stores[targets.rows], places)]

    def as_audiences(self, pairs: Pairs) -> Pairs:
        """From (query, item) to (audience, query). Each cut-off has an audience for each item."""
        return Pairs(self._cut_offs[pairs.rows] * self._data.items.size + pairs.items, pairs.rows)

    def _replay(
        self,
        encoders: Encoders,
        options: Options,
        steps: _Steps,
        make: Callable[[ItemStatistics | None, Cohort, Rows], _Parts],
    ) -> dict[str, Pairs]:
        """Run `make` at each cut-off. The histories are read once, and each query sees a prefix."""
        data, log, queries = self._data, self._data.log, self._data.queries
        tables = data.events, self._profiles(encoders), data.available, data.exclude
        cohort = Cohort(encoders, options.model_copy(update={"as_of": None}), *tables)
        users, times = cohort.encode_users(log.histories.users.decode(queries.users)), None
        if self._setup.as_of and log.histories.times:
            if log.recipe.scored_every or options.top_users:
                times = log.as_times(queries.as_of)
            else:  # each event's own time, which a float would round
                times = log.histories.times.take(queries.ends)
        asked = cohort.rows(users, np.full(len(users), UNKNOWN), pa.table({}), times)
        if options.active_since:
            is_active = cohort.is_active(users, asked.ends)
            steps = ((statistics, rows[is_active[rows]]) for statistics, rows in steps)

        def run(statistics: ItemStatistics | None, rows: Indices) -> _Parts:
            numbers = list_numbers(asked[rows])  # queries with the same history share a list
            parts = make(statistics, cohort, asked[rows[np.unique(numbers, return_index=True)[1]]])
            return [(name, self._top_k([_for_queries(x, numbers, rows)])) for name, x in parts]

        parts = defaultdict(list)
        for made in on_all_cores("Listing", run, steps, _LISTS_AT_ONCE, len(queries)):
            for name, entries in made:
                parts[name].append(entries)
        return {name: self._as_pairs(self._top_k(entries)) for name, entries in parts.items()}

    def _profiles(self, encoders: Encoders) -> pa.Table | None:
        source = self._setup.users and open_users(self._setup.users, encoders, self._setup.options)
        return source and self._data.of_judged_users(source)

    def _top_k(self, parts: Sequence[_Entries]) -> _Entries:
        """The best K of each list or audience, in order. The earlier entry wins a tie."""
        entries = _Entries(*map(np.concatenate, zip(*parts, strict=True)))
        lists = self._as_pairs(entries).rows
        order = np.lexsort((-entries.priorities, lists))
        return _Entries(*(x[order[positions_in_groups(lists[order]) < self.k]] for x in entries))

    def _as_pairs(self, entries: _Entries) -> Pairs:
        pairs = Pairs(entries.rows, entries.items)
        return self.as_audiences(pairs) if self._setup.options.top_users else pairs


def _for_queries(entries: _Entries, keys: Indices, queries: Indices) -> _Entries:
    """A join: each of the `queries` gets the entries whose `rows` equal its key, in their order."""
    order = np.argsort(entries.rows, kind="stable")
    firsts, stops = (entries.rows[order].searchsorted(keys, side) for side in ("left", "right"))
    rows, steps = expand_groups(stops - firsts)
    taken = order[firsts[rows] + steps]
    return _Entries(queries[rows], entries.items[taken], entries.priorities[taken])
