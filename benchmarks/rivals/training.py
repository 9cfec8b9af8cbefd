"""Other networks that learn from a log of events: RecBole's SASRec and torch-rechub's DIEN."""

import copy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from torch.nn import functional

from benchmarks.measuring import print_progress, seconds_of
from benchmarks.rivals.scoring import rechub_dien

_STEPS, _K = 50, 10
_VALIDATION_SHARE = 0.03  # of the events, as `dien-batch train` holds out on Amazon Beauty
_SASREC_BATCH, _SASREC_PATIENCE = 256, 5
_PAPER_BATCH, _PAPER_NEGATIVES, _PAPER_LEARNING_RATE = 512, 4, 0.003  # our paper preset's


@dataclass(frozen=True)
class Sequences:
    """A log, sorted by user and time. Each event is a sample, with those before it as history."""

    events: pd.DataFrame
    items: np.ndarray
    """[events]: indices from 1, since 0 is padding."""
    earlier: np.ndarray
    """[events]: how many earlier events the user has."""

    @classmethod
    def of(cls, events: pd.DataFrame) -> "Sequences":
        events = events.sort_values(["user_id", "timestamp"], ignore_index=True)
        earlier = events.groupby("user_id").cumcount().to_numpy()
        return cls(events, pd.factorize(events["item_id"])[0] + 1, earlier)

    @property
    def last_events(self) -> np.ndarray:
        """[users]: the position of each user's last event."""
        return np.flatnonzero(np.append(self.earlier[1:] == 0, True))

    def split(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the training samples, and of some users' last events for validation."""
        eligible = self.last_events[self.earlier[self.last_events] > 0]
        held_out = rng.permutation(eligible)[: round(_VALIDATION_SHARE * len(self.items))]
        return np.setdiff1d(np.arange(len(self.items)), held_out), held_out

    def histories(self, ends: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """[rows, longest]: the `lengths` items before each of `ends`, padded on the right."""
        steps = np.arange(lengths.max())
        positions = (ends - lengths)[:, None] + steps
        return self.items.take(positions, mode="clip") * (steps < lengths[:, None])


def rechub_epoch_seconds(events: pd.DataFrame, items: pd.DataFrame) -> float:
    """The time of torch-rechub's training steps, on batches like those of our paper preset.

    It needs one row for each candidate. A batch is padded only to its longest history.
    """
    log, rng = Sequences.of(events), np.random.default_rng(0)
    categories = np.zeros(log.items.max() + 1, np.int64)
    of_events = log.events.merge(items, how="left")["category"]
    categories[log.items] = pd.factorize(of_events, use_na_sentinel=False)[0] + 1
    model = rechub_dien(len(categories), categories.max() + 1)
    optimizer = torch.optim.Adam(model.parameters(), _PAPER_LEARNING_RATE)

    def step(columns: dict[str, torch.Tensor], labels: torch.Tensor) -> None:
        scores, auxiliary_loss = model(columns)
        optimizer.zero_grad()
        (functional.binary_cross_entropy(scores, labels) + auxiliary_loss).backward()
        optimizer.step()

    samples, seconds, copies = rng.permutation(log.split(rng)[0]), 0.0, 1 + _PAPER_NEGATIVES
    for batch in np.array_split(samples, -(-len(samples) // _PAPER_BATCH)):
        history = log.histories(batch, np.minimum(log.earlier[batch], _STEPS))
        drawn = rng.choice(log.items, (len(batch), _PAPER_NEGATIVES))  # by popularity
        indices = {
            "": np.column_stack([log.items[batch], drawn]).ravel(),
            "hist_": history.repeat(copies, axis=0),
            "neg_": (rng.choice(log.items, history.shape) * (history > 0)).repeat(copies, axis=0),
        }
        columns = {"user": torch.ones(len(batch) * copies, dtype=torch.int64)}
        for prefix, values in indices.items():
            columns[prefix + "item"] = torch.from_numpy(values)
            columns[prefix + "category"] = torch.from_numpy(categories[values])
        labels = (torch.arange(len(batch) * copies) % copies == 0).float()
        seconds += seconds_of(step, columns, labels)
    return seconds


def sasrec_figures(events: pd.DataFrame, truth: pd.DataFrame, epochs: int) -> tuple[float, float]:
    """SASRec's hit rate and NDCG on `truth`, which has one item for each user.

    The network, its loss and its settings are RecBole's own. Only the loop is ours: it batches by
    length, which spares a CPU most of the padding.
    """
    log, rng = Sequences.of(events), np.random.default_rng(0)
    torch.manual_seed(0)
    model = _sasrec(log.items.max() + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    training, held_out = log.split(rng)
    training = training[log.earlier[training] > 0]

    best, best_ndcg, best_epoch = model, -1.0, 0
    for epoch in range(1, epochs + 1):
        model.train()
        shuffled = rng.permutation(training)
        by_length = shuffled[np.argsort(log.earlier[shuffled], kind="stable")]
        batches = np.array_split(by_length, len(by_length) // _SASREC_BATCH + 1)
        for number in rng.permutation(len(batches)):
            rows = batches[number]
            inputs = _sasrec_inputs(log, rows, log.earlier[rows])
            optimizer.zero_grad()
            model.calculate_loss(inputs | {"item": torch.from_numpy(log.items[rows])}).backward()
            optimizer.step()
        _, ndcg = _judge(model, log, held_out, log.earlier[held_out], log.items[held_out])
        print_progress(f"Epoch {epoch}: validation NDCG {ndcg:.4f}")
        if ndcg > best_ndcg:
            best, best_ndcg, best_epoch = copy.deepcopy(model), ndcg, epoch
        if epoch == best_epoch + _SASREC_PATIENCE:
            break

    last = log.last_events
    next_items = log.events.loc[last, ["user_id"]].merge(truth, how="left")["item_id"]
    # An item without events gets the index 0, and counts as a miss.
    targets = pd.Index(log.events["item_id"].unique()).get_indexer(next_items) + 1
    return _judge(best, log, last + 1, log.earlier[last] + 1, targets)


def _sasrec(items: int) -> Any:
    import recbole
    from recbole.model.sequential_recommender.sasrec import SASRec

    torch.autograd.set_detect_anomaly(False)  # importing RecBole's models turns it on
    defaults = Path(recbole.__file__).parent / "properties" / "model" / "SASRec.yaml"
    settings = yaml.safe_load(defaults.read_text())
    settings |= {
        "layer_norm_eps": float(settings["layer_norm_eps"]),
        "USER_ID_FIELD": "user",
        "ITEM_ID_FIELD": "item",
        "LIST_SUFFIX": "s",
        "ITEM_LIST_LENGTH_FIELD": "length",
        "NEG_PREFIX": "negative_",
        "MAX_ITEM_LIST_LENGTH": _STEPS,
        "device": "cpu",
    }
    return SASRec(settings, SimpleNamespace(num=lambda _: items))


def _sasrec_inputs(
    log: Sequences, ends: np.ndarray, lengths: np.ndarray
) -> dict[str, torch.Tensor]:
    lengths = np.minimum(lengths, _STEPS)
    return {
        "items": torch.from_numpy(log.histories(ends, lengths)),
        "length": torch.from_numpy(lengths),
    }


@torch.no_grad()
def _judge(
    model: Any, log: Sequences, ends: np.ndarray, lengths: np.ndarray, targets: np.ndarray
) -> tuple[float, float]:
    """Hit rate and NDCG over the whole catalog, less the items of each user's history."""
    model.eval()
    ranks = []
    for rows in np.array_split(np.argsort(lengths), len(ends) // _SASREC_BATCH + 1):
        scores = model.full_sort_predict(_sasrec_inputs(log, ends[rows], lengths[rows])).numpy()
        np.put_along_axis(scores, log.histories(ends[rows], lengths[rows]), -np.inf, axis=1)
        scores[:, 0] = -np.inf
        of_targets = scores[np.arange(len(rows)), targets[rows]]
        ranks.append((scores >= of_targets[:, None]).sum(axis=1))
    rank = np.concatenate(ranks)
    return float(np.mean(rank <= _K)), float(np.mean((rank <= _K) / np.log2(rank + 1)))
