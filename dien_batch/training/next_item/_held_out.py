"""Replaying the scoring job on held-out events: to choose the epoch, fit the ranker, and report."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dien_batch.evaluation import (
    METHODS,
    Baselines,
    Queries,
    compare_lists,
    distinct_methods,
    joined_lists,
)
from dien_batch.model import DIEN, NextItemDIEN, Ranker
from dien_batch.retrieval import ItemStatistics, Pairs, Query, judge_lists
from dien_batch.tables import Indices
from dien_batch.training._validation import EPOCH_K, Findings, Predictions
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.next_item._pools import K, Pool, Refresh, make_pool
from dien_batch.training.next_item._queries import held_out_start, make_queries
from dien_batch.training.next_item._ranking import fit_ranker, ranked_lists


@dataclass(frozen=True)
class ReplaySettings:
    """The tunables of `HeldOut`."""

    epoch_candidates: float = 0.3  # this share of the usual candidates is enough to compare epochs
    rare_repeats: float = 0.05  # with fewer repeats among the targets, lists exclude seen items
    recounts: int = 5  # of the pairs of items before the held-out time, since each is slow
    cold_cut_offs: int = 4  # at one in so many, the ranker learns to do without the network
    report_steps: int = 600  # for a ranker that only makes the report's lists


SETTINGS = ReplaySettings()
_BaselineLists = tuple[Indices, dict[str, Pairs]]
"""The numbers of some queries, and each baseline's lists for them."""


class HeldOut:
    """An event log's validation samples, as the lists that a job would be asked for."""

    def __init__(self, data: Dataset, workers: Workers = ALONE) -> None:
        self._data, self._workers = data, workers
        self._judged, self._further = make_queries(data)
        # The time at which the held-out periods start, or None if the split is by user.
        self._start = held_out_start(data) if data.log.recipe.scored_every else None
        self._log = data.log.hiding(data.validation) if self._start is None else data.log
        self.statistics = self._count(data.log.end if self._start is None else self._start)
        """As a model that was trained without the held-out events would store them."""
        # Where users hardly ever come back to an item, a job would run with --exclude-seen.
        unseen, targets = self._judged.without_seen(data.log), len(self._judged.weights)
        self._exclude_seen = len(unseen.weights) > (1 - SETTINGS.rare_repeats) * targets
        self._targets = (unseen if self._exclude_seen else self._judged).targets

    def quick_ndcg(self, model: NextItemDIEN) -> float:
        """With a linear ranker, which has too few weights to overfit the lists that judge it."""
        numbers, share = np.arange(len(self._judged)), SETTINGS.epoch_candidates
        refreshes = [Refresh(self.statistics, numbers, with_network=True)]
        pool = make_pool(
            self._data, model, self._judged, refreshes, self.statistics, self._workers, share
        )
        ranker = fit_ranker(pool, numbers, self._data.encoders, hidden=False)
        lists = ranked_lists(ranker, pool, numbers, EPOCH_K, self._exclude_seen)
        return float(judge_lists(lists, self._targets, EPOCH_K)["ndcg"].mean())

    def evaluate(self, model: DIEN, predictions: Predictions, note: str) -> Findings:
        """The figures that `backtest` would give for the model's lists."""
        result = compare_lists(self.make_lists(model), self._targets, self._judged.users, K)
        better = [
            METHODS[x] for x, y in result["ndcg_differences"].items() if y["model"] == "worse"
        ]
        verdict = f"No baseline has a clearly better NDCG at {K} than the model."
        if self._data.has_learned_held_out:
            verdict += " But the run given as --init had learned the answers, so that says little."
        how = "Each is made at a cut-off of the schedule, and judged by what came until the next."
        if self._start is None:
            how = "Each is judged by one of its user's latest events or baskets, from those before."
        if self._start is None and self._log.timing:
            verdict += " All methods know other users' later events; a backtest --as-of hides them."
        if better:
            verdict = (
                f"The model loses to {', '.join(better)} by NDCG at {K}. "
                "Run `dien-batch backtest` before you publish its lists."
            )
        seen = "Lists may hold items that the user has seen."
        if self._exclude_seen:
            seen = "Users hardly ever come back to an item here, so no list holds a seen one."
        return Findings(
            f"Over the whole catalog, for {result['lists']:,} held-out lists",
            result["methods"],
            {"hit_rate": f"hit rate at {K}", "ndcg": "NDCG"},
            result["methods"]["model"]["ndcg"],
            verdict,
            bool(better),
            [f"{how} {seen}", note],
            predictions,
            is_calibrated=not isinstance(model, NextItemDIEN),
        )

    def make_lists(self, model: DIEN) -> dict[str, Pairs]:
        """The judged queries' lists, by the model and by each baseline. It fits any ranker."""
        queries, judged = self._judged, np.arange(len(self._judged))
        if isinstance(model, NextItemDIEN):
            queries = Queries.concat([queries, self._further])
        own_lists: list[_BaselineLists] = []
        refreshes = self._replay(queries, own_lists)
        pool = make_pool(self._data, model, queries, refreshes, self.statistics, self._workers)
        if isinstance(model, NextItemDIEN):
            assert isinstance(model.ranker, Ranker)
            lists = self._fit_ranker(model.ranker, pool, judged)
        else:
            lists = pool.lists(
                judged, pool.features[pool.grid(judged)[0], 0], K, self._exclude_seen
            )
        parts = [part for of_worker in self._workers.gather(own_lists) for part in of_worker]
        baselines = {x: joined_lists((rows, of[x]) for rows, of in parts) for x in parts[0][1]}
        return {"model": lists, **distinct_methods(baselines)[0]}

    def _fit_ranker(self, ranker: Ranker, pool: Pool, judged: Indices) -> Pairs:
        """Fit `ranker` to all queries. Each list comes from another, which has not met its user."""
        encoders, halves = self._data.encoders, pool.queries.users % 2
        if self._data.has_learned_held_out and ranker.output.weight.any():
            # A new ranker would trust the network too much, so that of the warm start stays.
            return ranked_lists(copy.deepcopy(ranker).cpu(), pool, judged, K, self._exclude_seen)

        def lists_of(half: int) -> Pairs:
            others = np.flatnonzero(halves != half)
            fitted = fit_ranker(pool, others, encoders, most_steps=SETTINGS.report_steps)
            return ranked_lists(fitted, pool, judged[halves[judged] == half], K, self._exclude_seen)

        jobs: list[Callable[[], Any]] = [
            lambda: fit_ranker(pool, np.arange(len(halves)), encoders).state_dict(),
            lambda: Pairs.merge([lists_of(half) for half in np.unique(halves[judged])]),
        ]
        weights, lists = self._workers.map(lambda job: job(), jobs)
        ranker.load_state_dict(weights)
        return lists

    def _replay(self, queries: Queries, baseline_lists: list[_BaselineLists]) -> Iterator[Refresh]:
        """What a job would have known at each cut-off. The judged queries must come first.

        Replaying is slow, so this also adds this worker's share of the `baseline_lists`.
        """
        data, log, catalog = self._data, self._log, self.statistics.catalog
        features = data.catalog.matched_features()
        baselines = Baselines.fit(log, catalog, features, self._start, K, self._exclude_seen)
        # Before the held-out time, the network and its pairs of items have learned the answers. So
        # the network is left out there, and the pairs are counted anew a few times.
        learned_until = -np.inf if self._start is None else self._start
        before = np.unique(queries.cut_offs[queries.cut_offs < learned_until])
        recounts = before[:: len(before) // SETTINGS.recounts + 1]
        earlier = empty = data.mark_known_items(ItemStatistics.empty(catalog))
        replayed = queries.replay(replace(self.statistics, counters=None), log)
        for step, (statistics, numbers) in enumerate(replayed):
            is_judged = numbers < len(self._judged)
            is_own = numbers % self._workers.count == self._workers.rank
            if len(judged := numbers[is_judged & is_own]):
                users, ends = queries.users[judged], queries.ends[judged]
                query = Query(data.histories, users, ends, None, self._exclude_seen)
                baseline_lists.append((judged, baselines.lists(statistics, query, K)))
            if (cut_off := queries.cut_offs[numbers[0]]) < learned_until:
                earlier = self._count(cut_off) if cut_off in recounts else earlier
                yield Refresh(_as_trained_on(earlier, statistics), numbers, with_network=False)
            else:
                is_cold = ~is_judged & (step % SETTINGS.cold_cut_offs == 0)
                yield Refresh(statistics, numbers[~is_cold], with_network=True)
                yield Refresh(
                    _as_trained_on(empty, statistics), numbers[is_cold], with_network=False
                )

    def _count(self, until: float) -> ItemStatistics:
        counted = ItemStatistics.count(self._log, self._data.encoders.items, until)
        return self._data.mark_known_items(counted)


def _as_trained_on(trained: ItemStatistics, refreshed: ItemStatistics) -> ItemStatistics:
    """The statistics of a refreshed bundle that was trained earlier, and on no item features."""
    assert trained.is_trained is not None
    return replace(
        refreshed,
        covisitation=trained.covisitation,
        transitions=trained.transitions,
        is_trained=trained.is_trained,
        is_described=np.zeros_like(trained.is_trained),
    )
