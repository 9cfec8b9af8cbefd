"""The simple methods that a model has to beat, each with the settings that suit the log."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from dien_batch.evaluation._queries import Queries, unit_in_seconds
from dien_batch.replay import Log
from dien_batch.retrieval import (
    Cap,
    Covisited,
    Favorites,
    Frequent,
    ItemCaps,
    ItemStatistics,
    Latest,
    Pairs,
    Popular,
    Query,
    Valued,
    full_lists,
    judge_lists,
)
from dien_batch.tables import Floats, Indices, Vocabulary, expand_groups

_FITTED_CUT_OFFS, _FITTED_QUERIES = 8, 2000  # the validation lists that each setting is tried on
_NO_VALUE = 1e-12  # below any that a source gives


@dataclass(frozen=True)
class BaselineGrid:
    """The settings that are tried. The first wins a tie. A half-life is an index into the
    counters' half-lives, where -1 is no decay and -2 is the longest.
    """

    decays: tuple[float, ...] = (0.9, 0.5, 0.8, 0.95, 0.99, 1.0)  # for each basket or day since
    popular_weights: tuple[float, ...] = (0.3, 0.01, 1.0)  # the most that popularity adds
    affinity_half_lives: tuple[int, ...] = (-1, -2, -4, -6)  # not all, as each feature tries each
    items_per_value: int = 100  # `affinity` lists only the most popular items of a feature value


_GRID = BaselineGrid()


@dataclass(frozen=True)
class Baselines:
    """The baselines, with the settings that `fit` chose.

    popular: by all events. trending: by decayed counts.
    affinity: popular items that share a feature value with the user's, such as an artist.
    frequent, recent: the user's own items, by decayed count and by recency.
    covisitation: with the user's latest items, as counted at the first cut-off.
    """

    item_features: Sequence[Indices]
    settings: Mapping[str, Any]
    """For `trending`, a half-life. For `affinity`, a feature's number and a half-life. For
    `frequent`, the settings of `Frequent`."""

    @classmethod
    def fit(
        cls,
        log: Log,
        catalog: Vocabulary,
        item_features: Sequence[Indices],
        before: float | None,
        k: int,
        exclude_seen: bool,
    ) -> "Baselines":
        """Choose each setting by NDCG at `k`, on the last few periods `before` a time.

        Without a time, on some users' last events.
        """
        frequent: list[Any] = list(product(_GRID.decays, _GRID.popular_weights, [None]))
        if times := log.histories.times:
            day = log.recipe.day / (unit_in_seconds(times, log.timing) or 1)
            frequent += product(_GRID.decays[:-1], _GRID.popular_weights[:1], [day])
        grid: dict[str, Sequence[Any]] = {
            "trending": range(-2, -len(log.recipe.half_lives) - 2, -1),
            "affinity": list(product(range(len(item_features)), _GRID.affinity_half_lives)),
            "frequent": frequent[: 1 if exclude_seen else None],  # they only order seen items
        }
        log = replace(log, recipe=log.recipe.model_copy(update={"pair_half_life": None}))
        log, queries = _validation(log, before)
        totals = Counter[tuple[str, Any]]()
        for statistics, rows in queries.replay(ItemStatistics.empty(catalog), log):
            some, counts = queries[rows], _decayed_counts(statistics)
            query = Query(log.histories, some.users, some.ends, None, exclude_seen)
            for name, setting in ((name, x) for name, options in grid.items() for x in options):
                source = _source(name, setting, item_features, counts, query)
                ndcg = judge_lists(source.best(query, k), some.targets, k)["ndcg"]
                totals[name, setting] += ndcg.sum()
        best = {
            name: max(options, key=lambda setting: totals[name, setting])
            for name, options in grid.items()
            if options
        }
        return cls(item_features, best)

    def lists(
        self, statistics: ItemStatistics, query: Query, k: int, caps: Sequence[Cap] = ()
    ) -> dict[str, Pairs]:
        """Each method's best `k`, by its own value of an item times any boost.

        A short list is filled up with popular items, so that no baseline loses for being short.
        """
        eligible = (statistics.counts > 0) & (True if query.eligible is None else query.eligible)
        query = replace(query, eligible=eligible)
        sources = self._sources(statistics, query)
        rules = ItemCaps.of(caps, k, sources["popular"].order, query)
        return {name: full_lists(source, query, rules) for name, source in sources.items()}

    def values(self, statistics: ItemStatistics, query: Query) -> tuple[Pairs, dict[str, Floats]]:
        """For audiences: all allowed pairs, and each method's value of them, which is never 0.

        "active" values all pairs alike, so it ranks users by their activity alone.
        """
        assert query.eligible is not None
        items = np.flatnonzero(query.eligible)
        pairs = Pairs(np.arange(len(query)).repeat(len(items)), np.tile(items, len(query)))
        pairs = pairs.where(query.allows(*pairs))
        values = {"active": np.ones(len(pairs.rows))}
        for name, source in self._sources(statistics, query).items():
            if isinstance(source, Valued):
                values[name] = pairs.look_up(*source.values(query)) + _NO_VALUE
        return pairs, {name: query.boosted(pairs.items, each) for name, each in values.items()}

    def _sources(self, statistics: ItemStatistics, query: Query) -> dict[str, Any]:
        counts, sources = _decayed_counts(statistics), {}
        sources["popular"] = Popular.of(statistics.counts, query)
        for name, setting in self.settings.items():
            sources[name] = _source(name, setting, self.item_features, counts, query)
        return sources | {"recent": Latest(), "covisitation": Covisited(statistics.covisitation)}


def _source(
    name: str, setting: Any, features: Sequence[Indices], counts: Floats, query: Query
) -> Any:
    if name == "trending":
        return Popular.of(counts[:, setting], query)
    if name == "affinity":
        feature, half_life = setting
        return Favorites.of(features[feature], counts[:, half_life], _GRID.items_per_value)
    return Frequent(counts[:, -2], *setting)


def _decayed_counts(statistics: ItemStatistics) -> Floats:
    """[items, half-lives], by index of the catalog."""
    assert statistics.counters
    return np.pad(statistics.counters.read(statistics.catalog.ids).counts[..., 0], [(1, 0), (0, 0)])


def _validation(log: Log, before: float | None) -> tuple[Log, Queries]:
    """A log whose counts do not hold the answers, and the queries to fit the settings on."""
    if before is None:
        starts = log.histories.starts
        latest = np.flatnonzero(np.diff(starts) > 1)
        latest = starts[latest[:: len(latest) // _FITTED_QUERIES + 1] + 1] - 1
        queries = Queries.of_next_events(log, latest, 1)
        rows, steps = expand_groups(starts[queries.users + 1] - queries.ends)
        at_the_end = replace(queries, cut_offs=np.full(len(queries), log.end))
        return log.hiding(queries.ends[rows] + steps), at_the_end
    if not (period := log.recipe.scored_every):
        latest = log.events.between(-np.inf, before).positions[-_FITTED_QUERIES:]
        return log, Queries.of_next_events(log, latest, _FITTED_CUT_OFFS)

    def some(users: Indices) -> Indices:
        return users[:: len(users) * _FITTED_CUT_OFFS // _FITTED_QUERIES + 1]

    cut_offs = before - period * np.arange(_FITTED_CUT_OFFS, 0, -1)
    return log, Queries.at_cut_offs(log, cut_offs, period, choose=some)
