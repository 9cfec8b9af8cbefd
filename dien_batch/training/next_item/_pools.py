"""Occasions with their candidates and the evidence on each: what the blend is fitted on."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model import DIEN, NETWORK_EVIDENCE, ItemEmbedding, NextItemDIEN
from dien_batch.retrieval import Pairs, Retriever, list_metrics
from dien_batch.runs import item_vectors
from dien_batch.scoring import Engine
from dien_batch.signals import with_signals
from dien_batch.tables import Arrays, Floats, Indices, positions_in_groups
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.next_item._occasions import Occasions

K = 10
_MISSED_TARGETS = 20  # they stand for all wanted items that were not retrieved
_RANDOM_CANDIDATES = 25  # and these for all other items
_ROWS_AT_ONCE = 250_000


@dataclass(frozen=True)
class Pool:
    """Each part is [occasions, candidates], unless it says otherwise."""

    evidence: Tensor
    """[occasions, candidates, evidence], in half precision to save memory."""
    weights: Tensor
    """How many items of the catalog each candidate stands for; 0 if it takes no part in a fit."""
    is_wanted: Tensor
    is_seen: Tensor
    listed: Tensor
    """Whether a list could hold the candidate: it was retrieved, and is not excluded."""
    wanted: Tensor
    """[occasions]: how many items the user took."""
    users: Tensor
    """[occasions]"""

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, occasions: Tensor) -> "Pool":
        """By a mask, or by the occasions' numbers."""
        # Indexing would copy one number at a time.
        occasions = torch.arange(len(self))[occasions]
        return Pool(*(part.index_select(0, occasions) for part in vars(self).values()))

    @classmethod
    def concat(cls, pools: Sequence["Pool"]) -> "Pool":
        width = max(pool.weights.shape[1] for pool in pools)

        def widened(part: Tensor) -> Tensor:
            padding = *(0, 0) * (part.ndim - 2), 0, width - part.shape[-1 if part.ndim < 3 else 1]
            return functional.pad(part, padding) if part.ndim > 1 else part

        return cls(*(torch.cat([widened(getattr(x, f.name)) for x in pools]) for f in fields(cls)))

    def judge(self, logits: Tensor, k: int = K) -> dict[str, np.ndarray]:
        """The metrics of each occasion's list."""
        # Among equal logits the wanted items come last, so a constant earns no hits.
        keys = self.is_wanted.numpy(), -logits.masked_fill(~self.listed, -torch.inf).numpy()
        best = torch.from_numpy(np.lexsort(keys)[:, :k])
        hits = (self.is_wanted & self.listed).gather(1, best).numpy()
        rows, places = np.nonzero(hits)
        return _judge_hits(rows, places, self.wanted.numpy(), k)


def _judge_hits(rows: Indices, places: Indices, wanted: Indices, k: int) -> dict[str, np.ndarray]:
    """From the row and the place, from 0, of each hit, and how many items each row wants."""
    misses = np.arange(len(wanted)).repeat(wanted - np.bincount(rows, minlength=len(wanted)))
    ranks = np.append(places + 1, np.full(len(misses), np.inf))
    return list_metrics(ranks, k, np.append(rows, misses))


def make_pool(
    data: Dataset, occasions: Occasions, model: DIEN | None, exclude_seen: bool, share: float = 1
) -> Pool:
    """Without a `model`, for events that it has learned, the network's evidence is 0.

    Args:
        share: of the usual number of candidates.
    """
    rows, wanted, statistics = occasions.rows, occasions.wanted, occasions.statistics
    histories, counts = data.histories, statistics.counts
    model = model and _with_item_table(model.eval())
    retriever = Retriever(statistics, item_vectors(model, statistics) if model else None)
    engine = ModelEngine(model, data, retriever) if model else None
    user_vectors = engine.user_vectors(rows, histories, with_popularity=True) if engine else None
    # Seen items stay in, so that the blend learns whether users come back to them.
    retrieved = retriever.retrieve(occasions.query(histories), K, user_vectors, share)
    missed = wanted.where(~wanted.is_in(retrieved))
    each = math.ceil(share * _RANDOM_CANDIDATES)
    drawn = np.random.default_rng(0).integers(1, len(counts), len(rows) * each)
    random = Pairs(np.arange(len(rows)).repeat(each), drawn)
    random = random.where(~random.is_in(wanted))
    pairs = Pairs.merge([retrieved, missed.first(_MISSED_TARGETS), random]).distinct()

    def in_each_row(chosen: Pairs) -> Indices:
        return np.bincount(chosen.rows, minlength=len(rows))

    is_wanted = pairs.is_in(wanted)
    was_retrieved = positions_in_groups(pairs.rows) < in_each_row(retrieved)[pairs.rows]
    rest = (len(counts) - 1 - in_each_row(retrieved) - in_each_row(missed)).clip(min=1)
    weights = np.ones(len(is_wanted), np.float32)
    for stands_in, total in [(is_wanted, in_each_row(missed)), (~is_wanted, rest)]:
        some = pairs.where(stands_in & ~was_retrieved)
        weights[stands_in & ~was_retrieved] = total[some.rows] / in_each_row(some)[some.rows]
    # Many items without a count are in the catalog only because they are taken later. The blend
    # must not learn from them that an item without events is a likely one.
    seen = histories.has_seen(rows.users[pairs.rows], pairs.items, rows.ends[pairs.rows])
    has_count = counts.take(pairs.items, mode="clip") > 0
    weights *= (has_count | seen) & (pairs.items < len(counts))

    def evidence_of(some: Pairs) -> np.ndarray:
        if engine:
            return engine.values("evidence", rows.paired(*some), histories).astype(np.float16)
        signals = with_signals(rows.paired(*some), histories, statistics, data.encoders).signals
        assert signals is not None
        return np.pad(signals.astype(np.float16), [(0, 0), (len(NETWORK_EVIDENCE), 0)])

    chunks = np.array_split(np.arange(len(weights)), len(weights) // _ROWS_AT_ONCE + 1)
    evidence = np.concatenate([evidence_of(pairs.where(chunk)) for chunk in chunks])
    listed = was_retrieved & (weights > 0) & ~(seen & exclude_seen)
    parts = [_padded(array, pairs.rows) for array in (evidence, weights, is_wanted, seen, listed)]
    parts += map(torch.from_numpy, (in_each_row(wanted), rows.users))
    return Pool(*parts)


class ModelEngine(Engine):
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


def _with_item_table(model: DIEN) -> DIEN:
    """A copy that looks each item's vector up, and does not add its fields for every row."""
    assert isinstance(model.items, ItemEmbedding)
    return copy.deepcopy(model, {id(model.items): model.items.as_table()})


def _padded(values: np.ndarray, rows: Indices) -> Tensor:
    columns = positions_in_groups(rows)
    grid = np.zeros((rows.max() + 1, columns.max() + 1, *values.shape[1:]), values.dtype)
    grid[rows, columns] = values
    return torch.from_numpy(grid)
