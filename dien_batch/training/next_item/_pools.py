"""Training data for the ranker: candidates and features for each query."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dien_batch.evaluation import Queries
from dien_batch.model import DIEN, NETWORK_FEATURES, ItemEmbedding, NextItemDIEN
from dien_batch.retrieval import ItemStatistics, Pairs, Query, Retriever
from dien_batch.runs import item_vectors
from dien_batch.scoring import Engine
from dien_batch.signals import with_signals
from dien_batch.tables import (
    UNKNOWN,
    Arrays,
    Floats,
    Indices,
    Mask,
    Rows,
    group_starts,
    positions_in_groups,
)
from dien_batch.training._workers import Workers
from dien_batch.training.data._dataset import Dataset

K = 10
"""The length of the lists that training retrieves for and reports on."""


@dataclass(frozen=True)
class PoolSettings:
    """Each query gets the retrieved items, and samples that stand for the rest of the catalog."""

    missed_targets: int = 20  # a sample of the targets that were not retrieved
    random_items: int = 25  # a sample of all other items
    queries_at_once: int = 1000  # these two bound the memory
    candidates_at_once: int = 250_000


SETTINGS = PoolSettings()


class Refresh(NamedTuple):
    """What a job knows at one cut-off, and the queries that it answers with that."""

    statistics: ItemStatistics
    queries: Indices
    with_network: bool
    """Whether the network retrieves candidates and gives features."""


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
    """Each candidate's weight as a target, or 0 if it is none."""
    is_seen: Mask
    was_retrieved: Mask

    @cached_property
    def spans(self) -> tuple[Indices, Indices]:
        """[queries]: each one's first candidate, and how many it has."""
        rows, firsts = self.pairs.rows, np.zeros(len(self.queries), np.int64)
        starts = group_starts(rows)
        firsts[rows[starts]] = starts
        return firsts, np.bincount(rows, minlength=len(firsts))

    def grid(self, queries: Indices) -> tuple[Indices, Mask]:
        """[queries, candidates]: their candidates' numbers, and which of those are not padding."""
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
    refreshes: Iterable[Refresh],
    trained: ItemStatistics,
    workers: Workers,
    share: float = 1,
) -> Pool:
    """Retrieve and describe candidates as a job would. The workers share the queries between them.

    Args:
        trained: the statistics of the events that the model has learned.
        share: how many candidates to take, as a share of the usual number.
    """
    histories, encoders, query_rows = data.histories, data.encoders, _rows_of(queries, data)
    model, rng = _with_item_table(model.eval(), trained.is_trained), np.random.default_rng(0)
    vectors = item_vectors(model, trained.with_typical_counts())
    engine = ModelEngine(model, data, Retriever(trained, vectors))
    is_own = workers.takes(len(queries))
    user_vectors = engine.user_vectors(query_rows[is_own], histories, True)
    places = is_own.cumsum() - 1  # of each query in `user_vectors`
    is_item = np.arange(encoders.items.size) != UNKNOWN

    def candidates(retriever: Retriever, chosen: Indices, ranker_knows: Mask) -> list[np.ndarray]:
        """The arrays of a `Pool` for the `chosen` queries, with zeros as the network's features."""
        # Seen items stay in, so that the ranker learns whether users come back to them.
        query = Query(histories, queries.users[chosen], queries.ends[chosen], is_item)
        interests = None if user_vectors is None else user_vectors[places[chosen]]
        retrieved = retriever.retrieve(query, K, interests, share)
        pairs, weights, targets, was_retrieved = _with_others(
            queries[chosen], retrieved, len(is_item), share, rng
        )
        rows = query_rows[chosen].paired(*pairs)
        is_seen = histories.has_seen(rows.users, rows.items, rows.ends)
        # The ranker has no say about an item of which nothing is known.
        weights *= is_seen | ranker_knows.take(pairs.items, mode="clip")
        weights *= pairs.items < len(is_item)
        rows = with_signals(rows, histories, retriever.statistics, encoders, (query, pairs.rows))
        assert rows.signals is not None
        features = np.pad(rows.signals.astype(np.float16), [(0, 0), (len(NETWORK_FEATURES), 0)])
        return [chosen[pairs.rows], pairs.items, features, weights, targets, is_seen, was_retrieved]

    parts, has_vector = [], []
    for statistics, numbers, with_network in refreshes:
        if len(numbers := numbers[is_own[numbers]]) == 0:
            continue
        assert statistics.is_trained is not None
        assert statistics.is_described is not None
        network_knows = (statistics.is_trained | statistics.is_described) & with_network
        ranker_knows = (statistics.counts > 0) | (statistics.is_described & ~statistics.is_trained)
        retriever = Retriever(statistics, vectors if with_network else None, encoders.item_features)
        for chosen in np.array_split(numbers, len(numbers) // SETTINGS.queries_at_once + 1):
            parts.append(candidates(retriever, chosen, ranker_knows))
            has_vector.append(network_knows.take(parts[-1][1], mode="clip"))

    # Join the parts, which `pop` frees one column at a time, and fill in the network's features.
    columns = [np.concatenate([part.pop(0) for part in parts]) for _ in range(7)]
    numbers, items, features = columns[:3]
    known = np.flatnonzero(np.concatenate(has_vector))
    for part in np.array_split(known, len(known) // SETTINGS.candidates_at_once + 1):
        values = engine.values("features", query_rows.paired(numbers[part], items[part]), histories)
        features[part, : len(NETWORK_FEATURES)] = values.reshape(-1, len(NETWORK_FEATURES))
    if not is_own.all():
        columns = list(map(workers.concatenate, columns))
    return Pool(queries, Pairs(*columns[:2]), *columns[2:])


def _rows_of(queries: Queries, data: Dataset) -> Rows:
    """A row for each query, whose item has no meaning yet."""
    starts = data.histories.starts[queries.users]
    return replace(
        data.rows[starts],
        ends=queries.ends,
        lengths=np.minimum(queries.ends - starts, data.encoders.spec.max_history),
        as_of=None if data.rows.as_of is None else queries.as_of,
    )


def _with_others(
    queries: Queries, retrieved: Pairs, items: int, share: float, rng: np.random.Generator
) -> tuple[Pairs, Floats, Floats, Mask]:
    """Add a sample of the missed targets, and one of all other items, to the retrieved items.

    Returns the `pairs`, `weights`, `targets` and `was_retrieved` of a `Pool`.
    """
    wanted, each = queries.targets, math.ceil(share * SETTINGS.random_items)
    missed = wanted.where(~wanted.is_in(retrieved))
    missed = missed.where(np.lexsort((rng.random(len(missed.rows)), missed.rows)))
    rows = np.arange(len(queries)).repeat(each)
    random = Pairs(rows, rng.integers(1, items, len(rows)))
    random = random.where(~random.is_in(wanted))
    pairs = Pairs.merge([retrieved, missed.first(SETTINGS.missed_targets), random]).distinct()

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
    """Runs a network in training. A click model gives its logit in place of every feature."""

    max_cells = 4096
    user_cells = 32  # so that the extractor's states stay in the cache

    def __init__(self, model: DIEN, data: Dataset, retriever: Retriever) -> None:
        super().__init__(data.encoders.with_spec(signals={}), retriever)
        self._model = model.eval()

    @torch.no_grad()
    def compute(self, output: str, inputs: Arrays) -> Floats:
        model, device = self._model, self._model.head.output.weight.device
        encoding = model.encode(**{x: torch.from_numpy(inputs[x]).to(device) for x in inputs})
        if isinstance(model, NextItemDIEN):
            user_vectors, features = model.ranker_features(encoding)
            return (features if output == "features" else user_vectors).cpu().numpy()
        return model.logits(encoding)[..., None].repeat(1, 1, len(NETWORK_FEATURES)).cpu().numpy()


def _with_item_table(model: DIEN, is_trained: Mask | None) -> DIEN:
    """A copy that looks each item's vector up in a table, instead of adding its fields every time.

    An item that first occurs among the held-out events gets the unknown id, like any new item.
    """
    assert isinstance(model.items, ItemEmbedding)
    embedding = copy.deepcopy(model.items, {id(model.items.fields): model.items.fields})
    embedding.codes[:, 0] *= torch.from_numpy(is_trained).to(embedding.codes.device)
    return copy.deepcopy(model, {id(model.items): embedding.as_table()})
