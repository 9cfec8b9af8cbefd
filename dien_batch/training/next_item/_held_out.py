"""Ranking the whole catalog for held-out events: to choose epochs and the blend, and to report."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dien_batch.evaluation import METHODS
from dien_batch.model import DIEN, Blend, NextItemDIEN
from dien_batch.retrieval import Baselines, Popular, Retriever, judge_lists
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.next_item import _occasions
from dien_batch.training.next_item._blending import (
    calibrate,
    fit_blend,
    fit_counts,
    fit_further,
    logits_of,
)
from dien_batch.training.next_item._newcomers import fit_newcomer
from dien_batch.training.next_item._pools import K, ModelEngine, Pool, make_pool
from dien_batch.training.report._findings import Findings

EPOCH_K = 50  # epochs are compared deeper in the list, where there is less noise
_QUICK_SHARE = 0.3  # of the usual candidates, which is enough to compare epochs
_CALIBRATED_LISTS = 500
_DRAW = 0.02  # of the NDCG; more where few lists leave more to chance
_Fit = Callable[[Pool], Blend]


@dataclass(frozen=True)
class TopK:
    """One method's results on the held-out events."""

    hit_rate: float
    ndcg: float

    @classmethod
    def of(cls, *parts: dict[str, np.ndarray]) -> "TopK":
        """From the metrics of each list."""
        names = "hit_rate", "ndcg"
        return cls(*(float(np.concatenate([x[name] for x in parts]).mean()) for name in names))


class HeldOut:
    """An event log's validation samples, as the lists that a job would be asked for."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self.statistics = data.statistics()
        """Of the whole log. Each of the occasions has its own, without its answers."""
        assert self.statistics.counters
        self._counting = counting = self.statistics.counters.counting
        self._is_by_time = _occasions.is_for_next_visit(data)
        self._occasions = (
            _occasions.after_cut_offs(data, counting)
            if self._is_by_time
            else [_occasions.latest_of_each_user(data, counting)]
        )
        # Where users hardly ever come back to an item, lists would be made with --exclude-seen.
        rows, (row, items) = self._occasions[0].rows, self._occasions[0].wanted
        repeats = data.histories.has_seen(rows.users[row], items, rows.ends[row])
        self.exclude_seen = bool(repeats.mean() < _occasions.RARE_REPEATS)

    def __len__(self) -> int:
        return sum(len(each.rows) for each in self._occasions)

    @property
    def usual_wait(self) -> float | None:
        """From a user's latest event to the cut-off, where lists are for the next visit."""
        rows = self._occasions[0].rows
        if not self._is_by_time or rows.moments is None:
            return None
        return float(np.median(rows.moments - rows.events["time"][rows.ends - 1]))

    def quick_ndcg(self, model: NextItemDIEN) -> float:
        """Under a linear blend, which has too few weights to flatter the lists it is fitted on."""
        pool = make_pool(self._data, self._occasions[0], model, self.exclude_seen, _QUICK_SHARE)
        blend = fit_blend(pool, self._data.encoders, hidden=False)
        return TopK.of(pool.judge(logits_of(blend, pool), EPOCH_K)).ndcg

    def fit_blend(self, model: NextItemDIEN) -> TopK:
        """Give the model the kind of blend that does best on users that it was not fitted on."""
        data, encoders = self._data, self._data.encoders
        pool = Pool.concat([make_pool(data, x, model, self.exclude_seen) for x in self._occasions])
        if data.has_learned_held_out and model.blend.linear.weight.any():
            # A new blend would trust the network too much, so that of the warm start stays.
            return TopK.of(pool.judge(logits_of(copy.deepcopy(model.blend).cpu(), pool)))
        fits: list[_Fit] = [partial(fit_blend, encoders=encoders, hidden=x) for x in (False, True)]
        if start := self._fit_counts():
            fits.append(partial(fit_further, start=start))
        results = [_cross_validate(fit, pool) for fit in fits]
        # A later kind gives better chances, or has learned from more, so it wins a draw.
        least = (1 - max(_DRAW, len(pool) ** -0.5)) * max(result.ndcg for result in results)
        chosen = max(number for number, result in enumerate(results) if result.ndcg >= least)
        model.blend.load_state_dict(fits[chosen](pool).state_dict())
        fit_newcomer(model, self._data, self._occasions[0])
        return results[chosen]

    def calibrate(self, model: NextItemDIEN) -> None:
        """For a network that has learned on since its blend was fitted."""
        some = self._occasions[0].thinned(_CALIBRATED_LISTS)
        pool = make_pool(self._data, some, model, self.exclude_seen)
        calibrate(model.cpu().blend, pool)

    def judge_network(self, model: DIEN) -> TopK:
        """For a model without a blend: its own scores, over the items that a job would rank."""
        histories, parts = self._data.histories, []
        for each in self._occasions:
            retriever = Retriever(each.statistics, None)
            query = replace(each.query(histories), exclude_seen=self.exclude_seen)
            if retriever.is_worthwhile(K, len(self._data.catalog.items.ids)):
                pairs = retriever.retrieve(query, K, None)
            else:
                everything = len(each.statistics.counts)
                pairs = Popular(each.statistics.by_popularity).best(query, everything)
            engine = ModelEngine(model, self._data, retriever)
            scores = engine.values("scores", each.rows.paired(*pairs), histories)
            lists = pairs.where(np.lexsort((-scores, pairs.rows))).first(K)
            parts.append(judge_lists(lists, each.wanted, K))
        return TopK.of(*parts)

    def findings(
        self, model: TopK, predictions: Predictions, note: str, is_calibrated: bool
    ) -> Findings:
        methods = {METHODS[name]: x for name, x in {"model": model, **self.baselines()}.items()}
        better = [name for name, method in methods.items() if method.ndcg > model.ndcg]
        verdict = f"No baseline has a better NDCG at {K} than the model."
        if better:
            verdict = (
                f"The model loses to {', '.join(better)} by NDCG at {K}. "
                "Run `dien-batch backtest` before you publish its lists."
            )
        if self._data.has_learned_held_out and not better:
            verdict += " But the run given as --init had learned the answers, so that says little."
        seen = "Lists may hold items that the user has seen."
        if self.exclude_seen:
            seen = "Users hardly ever come back to an item here, so no list holds a seen one."
        how = "Each is judged by one of its user's latest events or baskets, from those before."
        if self._is_by_time:
            how = "Each is made at a cut-off near the log's end, and judged by what came after."
        return Findings(
            f"Over the whole catalog, for {len(self):,} held-out lists",
            {
                name: {f"hit rate at {K}": f"{method.hit_rate:.4f}", "NDCG": f"{method.ndcg:.4f}"}
                for name, method in methods.items()
            },
            verdict,
            bool(better),
            [f"{how} {seen}", note],
            predictions,
            is_calibrated,
        )

    def baselines(self) -> dict[str, TopK]:
        results: dict[str, list[dict[str, np.ndarray]]] = {}
        for each in self._occasions:
            query = each.query(self._data.histories)
            query = replace(query, eligible=None, exclude_seen=self.exclude_seen)
            baselines = Baselines.fit(each.statistics, query, K, self._is_by_time)
            for name, lists in baselines.lists(query, K).items():
                results.setdefault(name, []).append(judge_lists(lists, each.wanted, K))
        return {name: TopK.of(*parts) for name, parts in results.items()}

    def _fit_counts(self) -> Blend | None:
        """Counts can be made as of any time, so the blend can learn from most of the log."""
        if not self._is_by_time:
            return None
        earlier = _occasions.earlier_cut_offs(self._data, self._counting)
        pools = [make_pool(self._data, each, None, self.exclude_seen) for each in earlier]
        return fit_counts(Pool.concat(pools), self._data.encoders) if pools else None


def _cross_validate(fit: _Fit, pool: Pool) -> TopK:
    halves = pool[pool.users % 2 == 0], pool[pool.users % 2 == 1]
    parts = [
        judged.judge(logits_of(fit(other), judged))
        for judged, other in (halves, halves[::-1])
        if len(judged)
    ]
    return TopK.of(*parts)
