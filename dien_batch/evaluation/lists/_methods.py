"""Each method's lists. The models and the baselines get the job's own cohorts, and so its rules."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._terminal import show_progress
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation.lists._past_and_future import PastAndFuture, read_some_users
from dien_batch.options import Options
from dien_batch.retrieval import Baselines, Pairs
from dien_batch.scoring import (
    PRIORITY,
    Available,
    Cohort,
    activity,
    cpu_cores,
    in_groups,
    open_users,
    query_for,
    score_cohort,
    users_by_store,
)
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    Indices,
    KeyedTable,
    Timing,
    canonical_ids,
    example_ids,
    positions_in_groups,
)

_COHORT_USERS = 2000
_FITTED_LENGTH = 10  # of the lists that the baselines of audiences are fitted on


class _Entries(NamedTuple):
    """A part of a method's lists. Those of highest priority come first in a list."""

    rows: Indices
    items: Indices
    priorities: np.ndarray


_Parts = Iterable[tuple[str, _Entries]]


@dataclass(frozen=True)
class Methods:
    """A list is `Pairs` of a row and its items, and an audience of an item and its rows."""

    setup: Setup
    data: PastAndFuture
    available: Available
    exclude: pa.Table | None

    @property
    def k(self) -> int:
        """An audience is as much smaller as the sample of users is."""
        options = self.setup.options
        return options.top_k or math.ceil((options.top_users or 0) * self.data.share_judged)

    def model(self, name: str) -> Pairs:
        engine = self.setup.engine(name)

        def make(cohort: Cohort) -> _Parts:
            for outcome, table in score_cohort(engine, cohort, None, awaits_merge=True):
                if outcome == "scored":
                    yield name, _Entries(*self._pairs(table), table[PRIORITY].to_numpy())

        return self._by_cohort(engine.encoders, self.setup.options_of(name), make)[name]

    def baselines(self, timing: Timing | None) -> dict[str, Pairs]:
        """They know every item of the past, whether or not a model does."""
        data, options = self.data, self.setup.options.model_copy(update={"context": {}})
        # With any basket size above 1, the events of one time are a set, as in `data.histories`.
        columns = self.setup.model.encoders.columns
        encoders = Encoders(columns, 1, data.items, [], [], timing=timing, basket_size=2)
        query = replace(data.query, exclude_seen=options.exclude_seen)
        lately = data.is_cut or self.setup.model.encoders.usual_wait is not None
        baselines = Baselines.fit(data.statistics, query, options.top_k or _FITTED_LENGTH, lately)
        make = self._baseline_audiences if options.top_users else self._baseline_lists
        return self._by_cohort(encoders, options, partial(make, baselines))

    def given(self, table: pa.Table) -> Pairs:
        """Lists that were made elsewhere, as they are."""
        name = table.column_names[-1]
        try:
            ranks = table[name].cast(pa.float64()).fill_null(np.nan).to_numpy()
        except pa.ArrowException:
            ranks = np.full(len(table), np.nan)
        if np.isnan(ranks).any():
            raise DienError(f"Column {name!r} of the lists table must have a number in every row.")
        pairs = self._pairs(table).where(np.argsort(ranks, kind="stable"))
        pairs = pairs.where((pairs.rows >= 0) & (pairs.items != UNKNOWN)).distinct()
        return self._joined([_Entries(*pairs, np.zeros(len(pairs.rows)))])

    def worth(self, pairs: Pairs) -> np.ndarray | None:
        """With --boost, that of each row's item; 0 if their store does not have it."""
        available, data = self.available, self.data
        if available.boosts is None:
            return None
        places = data.items.translation_to(available.items)[pairs.items]
        return available.boosts[available.offers(self._stores[pairs.rows], places)]

    def require_stock(self) -> None:
        if self.available.by and not self._stores.any():
            raise DienError(
                f"No user has a {self.available.by!r} that is in the available table, which has "
                f"{example_ids(self.available.stores.ids)}. Check that the users table spells "
                "its values alike, and its ids as the histories do."
            )

    @cached_property
    def _stores(self) -> Indices:
        """[rows]"""
        setup, profiles = self.setup, None
        if self.available.by:
            table = self._profiles(setup.model.encoders)
            profiles = KeyedTable.read(table, setup.columns, "user_id", "users")
        return self.available.stores_of(self.data.users, profiles)[self.data.judged]

    def _baseline_lists(self, baselines: Baselines, cohort: Cohort) -> _Parts:
        for users in users_by_store(cohort):
            stock, rows = cohort.stock(users.users), self._rows(cohort, users.users)
            eligible = stock.eligible & (self.data.statistics.counts > 0)
            query = replace(query_for(cohort, users), eligible=eligible)
            for name, pairs in baselines.lists(query, self.k, stock.caps).items():
                yield name, _Entries(rows[pairs.rows], pairs.items, np.zeros(len(pairs.rows)))

    def _baseline_audiences(self, baselines: Baselines, cohort: Cohort) -> _Parts:
        for everybody in users_by_store(cohort):
            for users in in_groups(everybody, int(cohort.stock(everybody.users).eligible.sum())):
                pairs, values = baselines.values(query_for(cohort, users))
                rows = self._rows(cohort, users.users)[pairs.rows]
                events = activity(cohort, users, self.data.statistics.counters)[pairs.rows]
                for name, value in values.items():
                    yield name, self._best([_Entries(rows, pairs.items, value * events)])

    def _by_cohort(
        self, encoders: Encoders, options: Options, make: Callable[[Cohort], _Parts]
    ) -> dict[str, Pairs]:
        """For the users whom the job would have known, a cohort of them on each core."""
        data = self.data

        def cohorts_of(rows: Indices) -> Indices:
            return np.where((rows >= 0) & data.has_list[rows], rows // _COHORT_USERS, -1)

        profiles, exclude = self._profiles(encoders), self.exclude
        of_events = cohorts_of(data.table_rows)
        of_pairs = None if exclude is None else cohorts_of(self._pairs(exclude).rows)

        def run(number: int) -> list[tuple[str, _Entries]]:
            events = data.table.filter(of_events == number)
            pairs = None if exclude is None else exclude.filter(of_pairs == number)
            return list(make(Cohort(encoders, options, events, profiles, self.available, pairs)))

        numbers = np.unique(of_events[of_events >= 0]).tolist() or [0]
        done: list[list[tuple[str, _Entries]]] = []
        with (
            ThreadPoolExecutor(cpu_cores()) as pool,
            show_progress("Listing", lambda: len(done) / len(numbers)),
        ):
            done.extend(pool.map(run, numbers))
        parts: dict[str, list[_Entries]] = {}
        for name, entries in (part for cohort in done for part in cohort):
            parts.setdefault(name, []).append(entries)
        return {name: self._joined(entries) for name, entries in parts.items()}

    def _profiles(self, encoders: Encoders) -> pa.Table | None:
        setup = self.setup
        source = setup.users and open_users(setup.users, encoders, setup.options)
        if source is None:
            return None
        return read_some_users(
            source, source.schema.names[0], lambda ids: self.data.rows_of(ids) >= 0
        )

    def _rows(self, cohort: Cohort, users: Indices) -> Indices:
        return self.data.rows_of(cohort.users.decode(users))

    def _pairs(self, table: pa.Table) -> Pairs:
        """Of a table whose first columns are the user and the item."""
        users, items = (canonical_ids(table[name], name) for name in table.column_names[:2])
        return Pairs(self.data.rows_of(users), self.data.items.encode(items))

    def _best(self, parts: Sequence[_Entries]) -> _Entries:
        """Each list's best K. The earlier wins a tie."""
        entries = _Entries(*map(np.concatenate, zip(*parts, strict=True)))
        lists = entries.items if self.setup.options.top_users else entries.rows
        order = np.lexsort((-entries.priorities, lists))
        return _Entries(*(x[order[positions_in_groups(lists[order]) < self.k]] for x in entries))

    def _joined(self, parts: Sequence[_Entries]) -> Pairs:
        rows, items, _ = self._best(parts)
        return Pairs(items, rows) if self.setup.options.top_users else Pairs(rows, items)
