"""Each method's lists. The models and the baselines get the job's own cohorts, and so its rules."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._queries import split_by
from dien_batch.evaluation._setup import Setup, on_all_cores
from dien_batch.evaluation.lists._baselines import Baselines
from dien_batch.evaluation.lists._trial import Trial
from dien_batch.options import Options
from dien_batch.replay import Log, read_times
from dien_batch.retrieval import ItemStatistics, Pairs
from dien_batch.scoring import (
    Available,
    Cohort,
    activity,
    in_groups,
    list_numbers,
    make_lists,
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
    """A part of a method's lists. Those of highest priority come first in a list."""

    rows: Indices
    items: Indices
    priorities: np.ndarray


_Parts = Iterable[tuple[str, _Entries]]
_Make = Callable[[ItemStatistics | None, Cohort, Rows], _Parts]
"""From what was known at a cut-off, entries whose `rows` are the `list_numbers` of the given."""


@dataclass(frozen=True)
class Methods:
    """A list is `Pairs` of a query and its items, and an audience of its number and its queries."""

    setup: Setup
    trial: Trial
    available: Available
    exclude: pa.Table | None

    @property
    def k(self) -> int:
        """An audience is as much smaller as the sample of users is."""
        options = self.setup.options
        return options.top_k or math.ceil((options.top_users or 0) * self.trial.share_judged)

    def model(self, name: str) -> Pairs:
        """With its bundle refreshed at each cut-off."""
        engine, encoders = self.setup.engine(name), self.trial.encoders[name]
        to_trial = encoders.items.translation_to(self.trial.items)

        def make(statistics: ItemStatistics | None, cohort: Cohort, asked: Rows) -> _Parts:
            listable, refreshed = (
                np.arange(encoders.items.size) < engine.encoders.items.size,
                engine,
            )
            if statistics:
                listable |= statistics.counts > 0
                refreshed = engine.with_statistics(statistics, encoders)
            lists = make_lists(refreshed, cohort.listing_only(listable), asked)
            assert lists.priority is not None
            entries = _Entries(list_numbers(lists.rows), to_trial[lists.rows.items], lists.priority)
            return [(name, _Entries(*(each[listable[lists.rows.items]] for each in entries)))]

        steps: Iterable[tuple[ItemStatistics | None, Indices]]
        if self.setup.as_of and self.setup.bundles[name].can_refresh:
            assert engine.retriever
            statistics = engine.retriever.statistics.reindexed(encoders.items)
            steps = self.trial.queries.replay(statistics, self._log_for(encoders))
        else:
            steps = ((None, rows) for rows in split_by(self.trial.queries.cut_offs))
        return self._play(encoders, self.setup.options_of(name), steps, make)[name]

    def baselines(self) -> dict[str, Pairs]:
        """They know every item with an event before the cut-off, whether or not a model does."""
        trial, model = self.trial, self.setup.model.encoders
        options, log = self.setup.options.model_copy(update={"context": {}}), trial.log
        # With any basket size above 1, the events of one time are a set, as in the log.
        spec = FeatureSpec(
            model.spec.columns, 1, timing=log.timing, basket_size=2, recipe=log.recipe
        )
        encoders = Encoders(spec, trial.items)
        features = [x[trial.items.translation_to(model.items)] for x in model.item_features]
        k = options.top_k or _FITTED_LENGTH
        is_later = self.setup.as_of or (log.recipe.scored_every and trial.truth_times)
        baselines = Baselines.fit(
            log, trial.items, features, trial.start if is_later else None, k, options.exclude_seen
        )

        def make(statistics: ItemStatistics | None, cohort: Cohort, asked: Rows) -> _Parts:
            assert statistics
            cohort = cohort.listing_only(np.ones(trial.items.size, bool))
            for users in users_by_store(cohort, asked):
                stock = cohort.stock(users.users)
                if options.top_k:
                    lists = baselines.lists(statistics, query_for(cohort, users), k, stock.caps)
                    for name, (rows, items) in lists.items():
                        yield name, _Entries(list_numbers(users)[rows], items, np.zeros(len(rows)))
                    continue
                for some in in_groups(users, int(stock.eligible.sum())):
                    (rows, items), values = baselines.values(statistics, query_for(cohort, some))
                    events = activity(cohort, some, statistics.counters)[rows]
                    for name, value in values.items():
                        yield name, _Entries(list_numbers(some)[rows], items, value * events)

        return self._play(encoders, options, trial.queries.replay(trial.statistics, log), make)

    def given(self, table: pa.Table) -> Pairs:
        """Lists that were made elsewhere, as they are. If they have times, a query gets its user's
        latest up to the cut-off. If not, a user has the same one at every cut-off.
        """
        trial, (user, item, rank, *time) = self.trial, table.column_names
        try:
            ranks = table[rank].cast(pa.float64()).fill_null(np.nan).to_numpy()
        except pa.ArrowException:
            ranks = np.full(len(table), np.nan)
        if np.isnan(ranks).any():
            raise DienError(f"Column {rank!r} of the lists table must have a number in every row.")
        users = trial.log.histories.users.encode(canonical_ids(table[user], user))
        made, asked = np.zeros(len(table)), np.zeros(len(trial.queries))
        if time and self.setup.as_of:
            times = self.setup.clock.read(table[time[0]], f"column {time[0]!r} of the lists table")
            if times.values.null_count:
                raise DienError(
                    f"Column {time[0]!r} of the lists table must have a time in every row."
                )
            made, asked = read_times(times, 0, trial.log.timing, Scratch()), trial.queries.as_of
        # Complex numbers sort by their real part first, so these are by user and then by time.
        keys, numbers = np.unique(users + 1j * made, return_inverse=True)
        latest = keys.searchsorted(trial.queries.users + 1j * asked, "right") - 1
        latest[np.append(keys.real, UNKNOWN)[latest] != trial.queries.users] = -1
        pairs = Pairs(numbers, trial.items.encode(canonical_ids(table[item], item)))
        pairs = pairs.where(np.argsort(ranks, kind="stable"))
        pairs = pairs.where(pairs.items != UNKNOWN).distinct()
        entries = _Entries(*pairs, -np.arange(len(pairs.rows), dtype=float))
        return self._joined([_for_queries(entries, latest, np.arange(len(latest)))])

    def boosts(self, pairs: Pairs) -> np.ndarray | None:
        """With --boost, that of each query's item; 0 if their store does not have it."""
        available, trial = self.available, self.trial
        if available.boosts is None:
            return None
        places = trial.items.translation_to(available.items)[pairs.items]
        return available.boosts[available.offers(self._stores[pairs.rows], places)]

    def require_stock(self) -> None:
        if self.available.by and not self._stores.any():
            raise DienError(
                f"No user has a {self.available.by!r} that is in the available table, which has "
                f"{example_ids(self.available.stores.ids)}. Check that the users table spells "
                "its values alike, and its ids as the histories do."
            )

    def as_audiences(self, pairs: Pairs) -> Pairs:
        """From queries and items to audiences and queries. Each cut-off has one for each item."""
        return Pairs(self._steps[pairs.rows] * self.trial.items.size + pairs.items, pairs.rows)

    @cached_property
    def _steps(self) -> Indices:
        return np.unique(self.trial.queries.cut_offs, return_inverse=True)[1]

    @cached_property
    def _stores(self) -> Indices:
        """[queries]"""
        setup, profiles = self.setup, None
        if self.available.by:
            table = self._profiles(setup.model.encoders)
            profiles = KeyedTable.read(table, setup.columns, "user_id", "users")
        return self.available.stores_of(self.trial.log.histories.users, profiles)[
            self.trial.queries.users
        ]

    @cached_property
    def _histories(self) -> pa.Table:
        return self.trial.of_judged_users(self.trial.source)

    def _log_for(self, encoders: Encoders) -> Log:
        """A model of impressions counts them all, and not only the clicked ones."""
        log = self.trial.log
        histories = (
            log.histories
            if encoders.spec.reads_only_clicks
            else replace(log.histories, positive=None)
        )
        return Log.for_model(histories, encoders, log.scratch)

    def _play(
        self,
        encoders: Encoders,
        options: Options,
        steps: Iterable[tuple[ItemStatistics | None, Indices]],
        make: _Make,
    ) -> dict[str, Pairs]:
        """The job at each cut-off. The histories are read once, and each query is a window."""
        log, queries = self.trial.log, self.trial.queries
        tables = self._histories, self._profiles(encoders), self.available, self.exclude
        cohort = Cohort(encoders, options.model_copy(update={"as_of": None}), *tables)
        users, times = cohort.encode_users(log.histories.users.decode(queries.users)), None
        if self.setup.as_of and log.histories.times:
            is_own = not (log.recipe.scored_every or options.top_users)  # floats would round them
            times = (
                log.histories.times.take(queries.ends) if is_own else log.as_times(queries.as_of)
            )
        asked = cohort.rows(users, np.full(len(users), UNKNOWN), pa.table({}), times)
        is_asked = cohort.is_active(users, asked.ends) if options.active_since else users >= 0

        def run(statistics: ItemStatistics | None, rows: Indices) -> list[tuple[str, _Entries]]:
            numbers = list_numbers(asked[rows])
            parts = make(statistics, cohort, asked[rows[np.unique(numbers, return_index=True)[1]]])
            return [(name, self._best([_for_queries(x, numbers, rows)])) for name, x in parts]

        steps = ((statistics, rows[is_asked[rows]]) for statistics, rows in steps)
        parts: dict[str, list[_Entries]] = {}
        for made in on_all_cores("Listing", run, steps, _LISTS_AT_ONCE, len(queries)):
            for name, entries in made:
                parts.setdefault(name, []).append(entries)
        return {name: self._joined(entries) for name, entries in parts.items()}

    def _profiles(self, encoders: Encoders) -> pa.Table | None:
        source = self.setup.users and open_users(self.setup.users, encoders, self.setup.options)
        return source and self.trial.of_judged_users(source)

    def _best(self, parts: Sequence[_Entries]) -> _Entries:
        """Each list's best K. The earlier wins a tie."""
        entries = _Entries(*map(np.concatenate, zip(*parts, strict=True)))
        lists = self._oriented(entries).rows
        order = np.lexsort((-entries.priorities, lists))
        return _Entries(*(x[order[positions_in_groups(lists[order]) < self.k]] for x in entries))

    def _joined(self, parts: Sequence[_Entries]) -> Pairs:
        return self._oriented(self._best(parts))

    def _oriented(self, entries: _Entries) -> Pairs:
        pairs = Pairs(entries.rows, entries.items)
        return self.as_audiences(pairs) if self.setup.options.top_users else pairs


def _for_queries(entries: _Entries, keys: Indices, queries: Indices) -> _Entries:
    """Each of the `queries` with the entries whose `rows` equal its key, in their order."""
    order = np.argsort(entries.rows, kind="stable")
    firsts, stops = (entries.rows[order].searchsorted(keys, side) for side in ("left", "right"))
    rows, steps = expand_groups(stops - firsts)
    taken = order[firsts[rows] + steps]
    return _Entries(queries[rows], entries.items[taken], entries.priorities[taken])
