"""How far an item's features alone can be trusted: fitted on known items, with their ids hidden."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from dien_batch.model import ItemEmbedding, NextItemDIEN, affinity
from dien_batch.retrieval import Retriever
from dien_batch.runs import item_vectors
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.next_item._occasions import Occasions
from dien_batch.training.next_item._pools import ModelEngine

_TARGETS, _ITEMS = 2000, 5000
_STEEPEST, _MOST_CREDIT = 2, 2


@torch.no_grad()
def fit_newcomer(model: NextItemDIEN, data: Dataset, occasions: Occasions) -> None:
    """The slope picks the wanted items best from all. The shift makes chances add up to 1 in a
    catalog of new items alone, so that a new item is as likely as an average one.
    """
    rows, statistics, histories = occasions.rows, occasions.statistics, data.histories
    rng, known = np.random.default_rng(0), np.flatnonzero(statistics.counts)
    row, items = occasions.wanted
    is_fresh = ~histories.has_seen(rows.users[row], items, rows.ends[row]) & np.isin(items, known)
    chosen = np.sort(rng.permutation(np.flatnonzero(is_fresh))[:_TARGETS])
    if len(chosen) == 0:
        return
    engine = ModelEngine(model, data, Retriever(statistics, item_vectors(model, statistics)))
    vectors = engine.user_vectors(rows, histories, with_popularity=False)
    assert vectors is not None
    interest = torch.from_numpy(vectors[row[chosen], :-1])

    def as_new(items: np.ndarray) -> torch.Tensor:
        assert isinstance(model.items, ItemEmbedding)
        return model.items.added(torch.from_numpy(items).to(model.items.codes.device), True).cpu()

    own = affinity(interest[:, None], as_new(items[chosen])[:, None]).mean()
    others = affinity(interest, as_new(rng.permutation(known)[:_ITEMS]))

    def log_mean(slope: float) -> float:
        return float((slope * others).logsumexp(dim=1).mean()) - np.log(others.shape[1])

    slope = minimize_scalar(
        lambda slope: log_mean(slope) - slope * float(own),
        bounds=(0, _STEEPEST),
        options={"xatol": 0.01},
    ).x
    # The signal `popularity` credits a new item with the median count, which is below the mean.
    counts = statistics.counts[known] + 1
    to_average = min(counts.mean() / np.median(counts), _MOST_CREDIT)
    assert model.blend.newcomer
    model.blend.newcomer.slope.fill_(slope)
    model.blend.newcomer.shift.fill_(np.log(to_average) - log_mean(slope))
