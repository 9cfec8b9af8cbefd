"""Training data for the ranker: candidates and features for each query."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dien_batch.evaluation import Queries
from dien_batch.model import DIEN, NETWORK_FEATURES, ItemEmbedding, NextItemDIEN
from dien_batch.retrieval import ItemStatistics, Pairs, Query, Retriever
from dien_batch.runs import item_vectors
from dien_batch.scoring import Engine
from dien_batch.signals import with_signals
from dien_batch.tables import UNKNOWN, Arrays, Floats, Indices, Mask, positions_in_groups
from dien_batch.training._workers import Workers
from dien_batch.training.data._dataset import Dataset

K = 10
_MISSED_TARGETS = 20  # they stand for all targets that were not retrieved
_RANDOM_CANDIDATES = 25  # and these for all other items
_QUERIES_AT_ONCE = 1000


@dataclass(frozen=True)
class Pool:
    """Each array has an entry for each candidate. Those of one query are neighbors."""

    queries: Queries
    pairs: Pairs
    features: np.ndarray
    """[candidates, features], in half precision to save memory."""
    weights: Floats
    """How many items of the catalog each candidate stands for; 0 if it takes no part in a fit."""
    targets: Floats
    """Its weight as a target, or 0."""
    is_seen: Mask
    was_retrieved: Mask

    @cached_property
    def spans(self) -> tuple[Indices, Indices]:
        """[queries]: each one's first candidate, and how many it has."""
        rows, firsts = self.pairs.rows, np.zeros(len(self.queries), np.int64)
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        firsts[rows[starts]] = starts
        return firsts, np.bincount(rows, minlength=len(firsts))

    def grid(self, queries: Indices) -> tuple[Indices, Mask]:
        """[queries, candidates]: their candidates' numbers, and which of those are no padding."""
        firsts, counts = (each[queries, None] for each in self.spans)
        columns = np.arange(counts.max())
        return firsts + np.minimum(columns, counts - 1), columns < counts

    def lists(self, queries: Indices, scores: np.ndarray, k: int, exclude_seen: bool) -> Pairs:
        """What a job would list, from `scores` [queries, candidates]. Targets lose a tie."""
        grid, is_real = self.grid(queries)
        listed = is_real & self.was_retrieved[grid] & ~(self.is_seen[grid] & exclude_seen)
        best = np.lexsort((self.targets[grid], -np.where(listed, scores, -np.inf)))[:, :k]
        rows, places = np.nonzero(np.take_along_axis(listed, best, axis=1))
        return Pairs(rows, self.pairs.items[grid[rows, best[rows, places]]])


def make_pool(
    data: Dataset,
    model: DIEN,
    queries: Queries,
    steps: Iterable[tuple[ItemStatistics, Indices, bool]],
    trained: ItemStatistics,
    workers: Workers,
    share: float = 1,
) -> Pool:
    """Each worker works on some of the queries, and gets the whole pool.

    Args:
        steps: what was known at each cut-off, the numbers of its queries, and whether the network
            takes part in them.
        trained: those of the events that the model has learned.
        share: of the usual number of candidates.
    """
    histories, encoders, asked = data.histories, data.encoders, data.rows_of(queries)
    model, rng = _with_item_table(model.eval(), trained.is_trained), np.random.default_rng(0)
    engine = ModelEngine(
        model, data, Retriever(trained, item_vectors(model, trained.with_typical_counts()))
    )
    is_own = np.zeros(len(queries), bool)
    is_own[workers.share(np.argsort(np.arange(len(queries)) % workers.count, kind="stable"))] = True
    user_vectors = engine.user_vectors(asked[is_own], histories, True)
    places = is_own.cumsum() - 1
    catalog = np.arange(encoders.items.size)

    parts, has_vector = [], []
    for statistics, numbers, with_network in steps:
        if len(numbers := numbers[is_own[numbers]]) == 0:
            continue
        assert engine.retriever
        assert statistics.is_trained is not None
        assert statistics.is_described is not None
        knows = (statistics.is_trained | statistics.is_described) & with_network
        vectors = engine.retriever.vectors if with_network else None
        retriever = Retriever(statistics, vectors, encoders.item_features)
        for own in np.array_split(numbers, len(numbers) // _QUERIES_AT_ONCE + 1):
            some = queries[own]
            # Seen items stay in, so that the ranker learns whether users come back to them.
            query = Query(histories, some.users, some.ends, catalog != UNKNOWN)
            retrieved = retriever.retrieve(
                query, K, None if user_vectors is None else user_vectors[places[own]], share
            )
            pairs, weights, targets, was_retrieved = _with_others(
                some, retrieved, len(catalog), share, rng
            )
            rows = asked[own].paired(*pairs)
            is_seen = histories.has_seen(rows.users, rows.items, rows.ends)
            # The ranker has no say about an item of which nothing is known.
            has_prior = statistics.is_described & ~statistics.is_trained
            weights *= is_seen | ((statistics.counts > 0) | has_prior).take(
                pairs.items, mode="clip"
            )
            weights *= pairs.items < len(catalog)
            signals = with_signals(
                rows, histories, statistics, encoders, (query, pairs.rows)
            ).signals
            assert signals is not None
            features = np.pad(signals.astype(np.float16), [(0, 0), (len(NETWORK_FEATURES), 0)])
            parts.append(
                [own[pairs.rows], pairs.items, features, weights, targets, is_seen, was_retrieved]
            )
            has_vector.append(knows.take(pairs.items, mode="clip"))

    numbers, items, features, *others = (
        np.concatenate([x.pop(0) for x in parts]) for _ in range(7)
    )
    chosen = np.flatnonzero(np.concatenate(has_vector))
    for part in np.array_split(chosen, len(chosen) // (250 * _QUERIES_AT_ONCE) + 1):
        rows = asked.paired(numbers[part], items[part])
        own_features = engine.values("features", replace(rows, signals=None), histories)
        features[part, : len(NETWORK_FEATURES)] = own_features.reshape(-1, len(NETWORK_FEATURES))
    columns = [numbers, items, features, *others]
    if not is_own.all():
        columns = list(map(workers.concatenate, columns))
    return Pool(queries, Pairs(*columns[:2]), *columns[2:])


def _with_others(
    queries: Queries, retrieved: Pairs, items: int, share: float, rng: np.random.Generator
) -> tuple[Pairs, Floats, Floats, Mask]:
    """The retrieved items, with a sample of the missed targets and one of all other items. Also
    gives each candidate's `weights`, `targets` and `was_retrieved`, as in a `Pool`.
    """
    wanted, each = queries.targets, math.ceil(share * _RANDOM_CANDIDATES)
    missed = wanted.where(~wanted.is_in(retrieved))
    missed = missed.where(np.lexsort((rng.random(len(missed.rows)), missed.rows)))
    random = Pairs(
        np.arange(len(queries)).repeat(each), rng.integers(1, items, len(queries) * each)
    )
    random = random.where(~random.is_in(wanted))
    pairs = Pairs.merge([retrieved, missed.first(_MISSED_TARGETS), random]).distinct()

    def in_each_query(chosen: Pairs) -> Indices:
        return np.bincount(chosen.rows, minlength=len(queries))

    targets = pairs.look_up(wanted, queries.weights).astype(np.float32)
    was_retrieved = positions_in_groups(pairs.rows) < in_each_query(retrieved)[pairs.rows]
    rest = (items - 1 - in_each_query(retrieved) - in_each_query(missed)).clip(min=1)
    weights = np.ones(len(targets), np.float32)
    for stands_in, total in [(targets > 0, in_each_query(missed)), (targets == 0, rest)]:
        some = pairs.where(stands_in & ~was_retrieved)
        weights[stands_in & ~was_retrieved] = total[some.rows] / in_each_query(some)[some.rows]
    return pairs, weights, targets, was_retrieved


class ModelEngine(Engine):
    """A network in training, on its own device. Its `features` are what it gives to the ranker, or
    if it has none, its logit in each of their places.
    """

    max_cells = 4096
    user_cells = 32  # so that the extractor's states stay in the cache

    def __init__(self, model: DIEN, data: Dataset, retriever: Retriever) -> None:
        super().__init__(data.encoders.with_spec(signals={}), retriever)
        self._model = model.eval()

    @torch.no_grad()
    def compute(self, output: str, inputs: Arrays) -> Floats:
        model, device = self._model, self._model.head.output.weight.device
        encoding = model.encode(
            **{name: torch.from_numpy(x).to(device) for name, x in inputs.items()}
        )
        if not isinstance(model, NextItemDIEN):
            return (
                model.logits(encoding)[..., None].repeat(1, 1, len(NETWORK_FEATURES)).cpu().numpy()
            )
        return model.ranker_features(encoding)[output == "features"].cpu().numpy()


def _with_item_table(model: DIEN, is_trained: Mask | None) -> DIEN:
    """A copy that looks each item's vector up, and does not add its fields for every row.

    An item that first occurs among the held-out events has no id in it, as a new item has none.
    """
    assert isinstance(model.items, ItemEmbedding)
    embedding = copy.deepcopy(model.items, {id(model.items.fields): model.items.fields})
    embedding.codes[:, 0] *= torch.from_numpy(is_trained).to(embedding.codes.device)
    return copy.deepcopy(model, {id(model.items): embedding.as_table()})
