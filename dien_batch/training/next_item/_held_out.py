"""Replaying the job on held-out events: to choose epochs, to fit the ranker, and to report."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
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
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.next_item._pools import K, Pool, make_pool
from dien_batch.training.next_item._queries import held_out_start, make_queries
from dien_batch.training.next_item._ranking import fit_ranker, ranked_lists
from dien_batch.training.report._findings import Findings

EPOCH_K = 50  # epochs are compared deeper in the list, where there is less noise
_QUICK_SHARE = 0.3  # of the usual candidates, which is enough to compare epochs
_RARE_REPEATS = 0.05  # of the targets
_RECOUNTS = 5
_REPORT_STEPS = 600  # for a ranker that only gives the report its lists
_COLD_CUT_OFFS = 4  # one in so many has queries for which all items are cold


class HeldOut:
    """An event log's validation samples, as the lists that a job would be asked for."""

    def __init__(self, data: Dataset, workers: Workers = ALONE) -> None:
        self._workers = workers
        self._data, self._log, catalog = data, data.log, data.encoders.items
        judged, self._further = make_queries(data)
        if data.log.recipe.scored_every:
            self._start = self._learned_until = held_out_start(data)
        else:
            self._log = data.log.hiding(data.validation)
            self._start, self._learned_until = data.log.end, -np.inf
        self._statistics = data.described(ItemStatistics.count(self._log, catalog, self._start))
        """As a model that was trained without the held-out events would store them."""
        # Where users hardly ever come back to an item, lists would be made with --exclude-seen.
        unseen = judged.without_seen(data.log)
        self._exclude_seen = len(unseen.weights) > (1 - _RARE_REPEATS) * len(judged.weights)
        self._judged, self._targets = judged, (unseen if self._exclude_seen else judged).targets
        self._baseline_lists: dict[str, list[tuple[Indices, Pairs]]] = {}

    def quick_ndcg(self, model: NextItemDIEN) -> float:
        """Under a linear ranker, which has too few weights to flatter its own training lists."""
        data, numbers = self._data, np.arange(len(self._judged))
        steps = [(self._statistics, numbers, True)]
        pool = make_pool(
            data, model, self._judged, steps, self._statistics, self._workers, _QUICK_SHARE
        )
        ranker = fit_ranker(pool, numbers, data.encoders, hidden=False)
        lists = ranked_lists(ranker, pool, numbers, EPOCH_K, self._exclude_seen)
        return float(judge_lists(lists, self._targets, EPOCH_K)["ndcg"].mean())

    def fit_ranker(self, model: NextItemDIEN) -> Pairs:
        """Returns the judged queries' lists, each from a ranker that has not met its user."""
        data, judged = self._data, np.arange(len(self._judged))
        queries = Queries.concat([self._judged, self._further])
        pool = self._pool(model, queries)
        own = model.ranker
        assert isinstance(own, Ranker)
        if data.has_learned_held_out and own.output.weight.any():
            # A new ranker would trust the network too much, so that of the warm start stays.
            return ranked_lists(copy.deepcopy(own).cpu(), pool, judged, K, self._exclude_seen)

        def lists_of(half: int) -> Pairs:
            is_own = queries.users % 2 == half
            ranker = fit_ranker(
                pool, np.flatnonzero(~is_own), data.encoders, most_steps=_REPORT_STEPS
            )
            return ranked_lists(ranker, pool, judged[is_own[judged]], K, self._exclude_seen)

        fits: list[Callable[[], Any]] = [
            lambda: fit_ranker(pool, np.arange(len(queries)), data.encoders).state_dict(),
            lambda: Pairs.merge([*map(lists_of, np.unique(queries.users[judged] % 2))]),
        ]
        weights, lists = self._workers.map(lambda fit: fit(), fits)
        own.load_state_dict(weights)
        return lists

    def network_lists(self, model: DIEN) -> Pairs:
        """For a model without a ranker: by its own scores, of the items that are retrieved."""
        pool, numbers = self._pool(model, self._judged), np.arange(len(self._judged))
        logits = pool.features[pool.grid(numbers)[0], 0]
        return pool.lists(numbers, logits, K, self._exclude_seen)

    def findings(
        self, lists: Pairs, predictions: Predictions, note: str, is_calibrated: bool
    ) -> Findings:
        """The figures of `backtest`, for the model's lists."""
        baselines = {name: joined_lists(each) for name, each in self._baseline_lists.items()}
        methods = {"model": lists, **distinct_methods(baselines)[0]}
        result = compare_lists(methods, self._targets, self._judged.users, K)
        better = [
            METHODS[x] for x, y in result["ndcg_differences"].items() if y["model"] == "worse"
        ]
        verdict = f"No baseline has a clearly better NDCG at {K} than the model."
        if better:
            verdict = (
                f"The model loses to {', '.join(better)} by NDCG at {K}. "
                "Run `dien-batch backtest` before you publish its lists."
            )
        if self._data.has_learned_held_out and not better:
            verdict += " But the run given as --init had learned the answers, so that says little."
        how = "Each is judged by one of its user's latest events or baskets, from those before."
        if not self._log.recipe.scored_every and self._log.timing and not better:
            verdict += " All methods know other users' later events; a backtest --as-of hides them."
        if self._log.recipe.scored_every:
            how = (
                "Each is made at a cut-off of the schedule, and judged by what came until the next."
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
            is_calibrated,
        )

    def _pool(self, model: DIEN, queries: Queries) -> Pool:
        """The judged queries come first. The same replay gives the baselines' lists for them."""
        data, log, own = self._data, self._log, self._statistics
        self._baseline_lists.clear()
        features = data.catalog.matched_features()
        start = self._start if log.recipe.scored_every else None
        baselines = Baselines.fit(log, own.catalog, features, start, K, self._exclude_seen)

        def steps() -> Iterator[tuple[ItemStatistics, Indices, bool]]:
            # Before the held-out time, the network and its pairs of items have learned the answers.
            # So the network is left out there, and the pairs are counted anew a few times.
            before = np.unique(queries.cut_offs[queries.cut_offs < self._learned_until])
            recounts = before[:: len(before) // _RECOUNTS + 1]
            earlier = cold = data.described(ItemStatistics.empty(own.catalog))
            replayed = queries.replay(replace(own, counters=None), log)
            for step, (statistics, numbers) in enumerate(replayed):
                is_judged = numbers < len(self._judged)
                if len(judged := numbers[is_judged]):
                    users, ends = queries.users[judged], queries.ends[judged]
                    query = Query(data.histories, users, ends, None, self._exclude_seen)
                    for name, lists in baselines.lists(statistics, query, K).items():
                        self._baseline_lists.setdefault(name, []).append((judged, lists))
                if (cut_off := queries.cut_offs[numbers[0]]) < self._learned_until:
                    if cut_off in recounts:
                        earlier = data.described(ItemStatistics.count(log, own.catalog, cut_off))
                    yield _with_pairs_of(earlier, statistics), numbers, False
                    continue
                is_cold = ~is_judged & (step % _COLD_CUT_OFFS == 0)
                yield statistics, numbers[~is_cold], True
                yield _with_pairs_of(cold, statistics), numbers[is_cold], False

        return make_pool(data, model, queries, steps(), own, self._workers)


def _with_pairs_of(trained: ItemStatistics, refreshed: ItemStatistics) -> ItemStatistics:
    """As a bundle would be that was trained earlier, and whose network knows no item's features."""
    assert trained.is_trained is not None
    return replace(
        refreshed,
        covisitation=trained.covisitation,
        transitions=trained.transitions,
        is_trained=trained.is_trained,
        is_described=np.zeros_like(trained.is_trained),
    )
