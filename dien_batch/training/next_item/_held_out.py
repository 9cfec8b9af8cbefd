"""Ranking the whole catalog for held-out events: to choose epochs and the blend, and to report."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dien_batch.evaluation import METHODS, list_metrics
from dien_batch.model import DIEN, NETWORK_EVIDENCE, Blend, NextItemDIEN
from dien_batch.retrieval import (
    Latest,
    Pairs,
    Popular,
    Query,
    Retriever,
    baseline_lists,
)
from dien_batch.runs import item_vectors
from dien_batch.scoring import Engine
from dien_batch.signals import with_signals
from dien_batch.tables import UNKNOWN, Arrays, Floats, Indices, positions_in_groups
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.next_item._blending import Pool, fit_blend, seen_answers
from dien_batch.training.next_item._occasions import comebacks, occasions
from dien_batch.training.report._findings import Findings

K = 10
EPOCH_K = 50  # epochs are compared deeper in the list, where there is less noise
_MAX_SAMPLES = 5000
_RANDOM_CANDIDATES = 25  # they stand for all items that were not retrieved
_QUICK_SHARE = 0.3  # of the usual candidates, which is enough to compare epochs
_RARE_REPEATS = 0.01
_DRAW = 0.98
_ENOUGH_COMEBACKS, _OWN_ITEMS = 100, 100


@dataclass(frozen=True)
class TopK:
    """One method's results on the held-out events."""

    hit_rate: float
    ndcg: float

    @classmethod
    def of(cls, ranks: np.ndarray, k: int = K) -> "TopK":
        """From the place of each sample's target in its list, from 1."""
        metrics = list_metrics(ranks, k)
        return cls(float(metrics["hit_rate"].mean()), float(metrics["ndcg"].mean()))


class HeldOut:
    """An event log's validation samples. `statistics` are counted without them."""

    def __init__(self, data: Dataset) -> None:
        self._data, self.statistics = data, data.statistics(with_held_out=False)
        self._rows = rows = occasions(data, _MAX_SAMPLES)
        catalog = np.arange(data.catalog.items.size) != UNKNOWN
        self._query = Query(data.histories, rows.users, rows.ends, catalog)
        # Where users hardly ever come back to an item, lists would be made with --exclude-seen.
        repeats = data.histories.has_seen(rows.users, rows.items, rows.ends)
        self.exclude_seen = bool(repeats.mean() < _RARE_REPEATS)

    def __len__(self) -> int:
        return len(self._rows)

    @torch.no_grad()
    def quick_ndcg(self, model: NextItemDIEN) -> float:
        """Under a linear blend, which has too few weights to flatter the samples it is fit on."""
        pool = self._pool(model, _QUICK_SHARE)
        ranks = pool.ranks(self._fit(pool, hidden=False).logits(pool.evidence))
        return TopK.of(ranks.numpy(), EPOCH_K).ndcg

    @torch.no_grad()
    def choose_blend(self, model: NextItemDIEN) -> tuple[Blend, TopK]:
        """The linear blend or the MLP, by NDCG on users that each was not fitted on."""
        pool, folds = self._pool(model), torch.from_numpy(self._rows.users % 2 == 0)
        results = {}
        for hidden in (False, True):
            ranks = [
                pool[fold].ranks(self._fit(pool[~fold], hidden).logits(pool.evidence[fold]))
                for fold in (folds, ~folds)
            ]
            results[hidden] = TopK.of(torch.cat(ranks).numpy())
        # The MLP gives better chances, so it wins a draw.
        hidden = results[True].ndcg >= _DRAW * results[False].ndcg
        return self._fit(pool, hidden), results[hidden]

    def judge_network(self, model: DIEN) -> TopK:
        """For a model without a blend: its own scores, over the items that a job would rank."""
        retriever = Retriever(self.statistics, None)
        query = replace(self._query, exclude_seen=self.exclude_seen)
        if retriever.is_worthwhile(K, len(self._data.catalog.items.ids)):
            pairs = retriever.retrieve(query, K, None)
        else:
            pairs = Popular(self.statistics.by_popularity).best(query, len(self.statistics.counts))
        engine = _ModelEngine(model, self._data, retriever)
        scores = engine.values("scores", self._rows.paired(*pairs), self._data.histories)
        return self._judge(pairs.where(np.lexsort((-scores, pairs.rows))))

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
        seen = "Lists may hold items that the user has seen."
        if self.exclude_seen:
            seen = "Users hardly ever come back to an item here, so no list holds a seen one."
        return Findings(
            f"Over the whole catalog, for {len(self):,} held-out events",
            {
                name: {f"hit rate at {K}": f"{method.hit_rate:.4f}", "NDCG": f"{method.ndcg:.4f}"}
                for name, method in methods.items()
            },
            verdict,
            bool(better),
            [f"Each event is one of its user's latest, predicted from those before. {seen}", note],
            predictions,
            is_calibrated,
        )

    def baselines(self) -> dict[str, TopK]:
        query = replace(self._query, eligible=None, exclude_seen=self.exclude_seen)
        lists = baseline_lists(self.statistics, query, K, lately=False)
        return {name: self._judge(pairs) for name, pairs in lists.items()}

    def _fit(self, pool: Pool, hidden: bool) -> Blend:
        return fit_blend(pool, self._comebacks, self._data.encoders, hidden)

    @cached_property
    def _comebacks(self) -> Pool | None:
        data, timing = self._data, self._data.encoders.timing
        if self.exclude_seen or timing is None or timing.seconds_per_unit is None:
            return None
        rows = comebacks(data, _MAX_SAMPLES)
        if len(rows) < _ENOUGH_COMEBACKS:
            return None
        own = Latest().best(Query(data.histories, rows.users, rows.ends), _OWN_ITEMS)
        pairs = Pairs.merge([Pairs(np.arange(len(rows)), rows.items), own]).distinct()
        signals = with_signals(rows.paired(*pairs), data.histories, self.statistics, data.encoders)
        assert signals.signals is not None
        evidence = np.pad(signals.signals, [(0, 0), (len(NETWORK_EVIDENCE), 0)])
        evidence[:, seen_answers(data.encoders)] = 0
        arrays = evidence, np.ones(len(evidence), np.float32), np.ones(len(evidence), bool)
        return Pool(*(_padded(x, pairs.rows, positions_in_groups(pairs.rows)) for x in arrays))

    def _judge(self, lists: Pairs) -> TopK:
        ranks = np.full(len(self), np.inf)
        is_target = lists.items == self._rows.items[lists.rows]
        ranks[lists.rows[is_target]] = positions_in_groups(lists.rows)[is_target] + 1
        return TopK.of(ranks)

    def _pool(self, model: DIEN, share: float = 1) -> Pool:
        rows, histories, counts = self._rows, self._data.histories, self.statistics.counts
        retriever = Retriever(self.statistics, item_vectors(model.eval(), self.statistics))
        engine = _ModelEngine(model, self._data, retriever)
        user_vectors = engine.user_vectors(rows, histories, with_popularity=True)
        # Seen items stay in, so that the blend learns whether users come back to them.
        retrieved = retriever.retrieve(self._query, K, user_vectors, share)

        # Each sample's target, then its retrieved items, then random ones; each item once.
        samples = np.arange(len(rows))
        drawn = np.random.default_rng(0).integers(1, len(counts), len(rows) * _RANDOM_CANDIDATES)
        random = Pairs(samples.repeat(_RANDOM_CANDIDATES), drawn)
        pairs = Pairs.merge([Pairs(samples, rows.items), retrieved, random]).distinct()
        columns, was_retrieved = positions_in_groups(pairs.rows), pairs.is_in(retrieved)
        is_random = ~was_retrieved & (columns > 0)
        rest = len(counts) - 1 - np.bincount(pairs.rows, ~is_random)
        each = rest.clip(min=1) / np.bincount(pairs.rows, is_random).clip(min=1)
        weights = np.where(is_random, each[pairs.rows], 1)

        # Many items without a count are in the catalog only because they were held out. The blend
        # must not learn from them that an item without events is a likely one.
        seen = histories.has_seen(rows.users[pairs.rows], pairs.items, rows.ends[pairs.rows])
        has_count = counts.take(pairs.items, mode="clip") > 0
        weights *= (has_count | seen) & (pairs.items < len(counts))
        evidence = engine.values("evidence", rows.paired(*pairs), histories)
        listed = was_retrieved & ~(seen & self.exclude_seen)
        arrays = evidence, weights.astype(np.float32), listed
        return Pool(*(_padded(array, pairs.rows, columns) for array in arrays))


class _ModelEngine(Engine):
    """A network in training, on its own device. Its `evidence` is one more output."""

    max_cells = 4096

    def __init__(self, model: DIEN, data: Dataset, retriever: Retriever) -> None:
        super().__init__(data.encoders, retriever)
        self._model = model.eval()

    @torch.no_grad()
    def compute(self, output: str, inputs: Arrays) -> Floats:
        device = self._model.head.output.weight.device
        tensors = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
        if output == "evidence":
            assert isinstance(self._model, NextItemDIEN)
            signals = tensors.pop("signals")
            encoding = self._model.encode(**tensors)
            return self._model.evidence(encoding, signals)[0].cpu().numpy()
        return self._model(**tensors)[list(self.encoders.outputs).index(output)].cpu().numpy()


def _padded(values: np.ndarray, rows: Indices, columns: Indices) -> Tensor:
    grid = np.zeros((rows.max() + 1, columns.max() + 1, *values.shape[1:]), values.dtype)
    grid[rows, columns] = values
    return torch.from_numpy(grid)
