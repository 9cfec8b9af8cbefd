"""RecBole's SASRec on the split that dien-batch trains on, as a peer for whole-catalog ranking.

    OMP_NUM_THREADS=1 python benchmarks/sasrec.py DATA

DATA holds events.parquet and held_out.parquet. The network, its loss and its settings are
RecBole's own. Only the loop is ours: it batches by length, which spares a CPU most padding.
"""

import copy
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq
import recbole
import torch
import yaml
from recbole.model.sequential_recommender.sasrec import SASRec

from dien_batch._config import PRESETS
from dien_batch.tables import Clock, Indices, canonical_ids, expand_groups, windows
from dien_batch.training import Dataset, Sources, choose_task

_STEPS, _BATCH, _K = 50, 256, 10


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--epochs", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--patience", type=click.IntRange(min=1), default=5, show_default=True)
def main(folder: Path, epochs: int, patience: int) -> None:
    config = PRESETS["default"]
    sources = Sources.open(config, folder / "events.parquet", None, None, None)
    data = Dataset.read(sources, config, Clock(), choose_task(config, False).split)
    events, samples, rng = data.rows.events["item"], data.samples, np.random.default_rng(0)
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(False)  # importing RecBole's models turns it on
    model = _sasrec(data.catalog.items.size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)

    training, held = data.training[samples.earlier[data.training] > 0], data.validation
    best, best_ndcg, best_epoch, started = model, -1.0, 0, time.perf_counter()
    for epoch in range(1, epochs + 1):
        model.train()
        shuffled = rng.permutation(training)
        by_length = shuffled[np.argsort(samples.earlier[shuffled], kind="stable")]
        batches = np.array_split(by_length, len(by_length) // _BATCH + 1)
        for number in rng.permutation(len(batches)):
            rows = batches[number]
            batch = _batch(events, samples.ends[rows], samples.earlier[rows])
            optimizer.zero_grad()
            model.calculate_loss({**batch, "item": torch.from_numpy(events[rows])}).backward()
            optimizer.step()
        _, ndcg = _judge(model, events, samples.ends[held], samples.earlier[held], events[held])
        click.echo(f"epoch {epoch}: NDCG {ndcg:.4f} ({time.perf_counter() - started:.0f} s)")
        if ndcg > best_ndcg:
            best, best_ndcg, best_epoch = copy.deepcopy(model), ndcg, epoch
        if epoch == best_epoch + patience:
            break

    truth = pq.read_table(folder / "held_out.parquet")
    users = samples.user_ids.encode(canonical_ids(truth["user_id"], "user_id"))
    targets = data.catalog.items.encode(canonical_ids(truth["item_id"], "item_id"))
    starts, ends = (np.searchsorted(samples.users, users + step) for step in (0, 1))
    hit_rate, ndcg = _judge(best, events, ends, ends - starts, targets)
    click.echo(f"epoch {best_epoch}: hit rate at {_K} {hit_rate:.4f}, NDCG {ndcg:.4f}")


def _sasrec(items: int) -> Any:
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


def _batch(events: Indices, ends: Indices, earlier: Indices) -> dict[str, torch.Tensor]:
    lengths = np.minimum(earlier, _STEPS)
    return {
        "items": torch.from_numpy(windows(events, ends, lengths)),
        "length": torch.from_numpy(lengths),
    }


@torch.no_grad()
def _judge(
    model: Any, events: Indices, ends: Indices, earlier: Indices, targets: Indices
) -> tuple[float, float]:
    """Hit rate and NDCG over the whole catalog, less each user's seen items."""
    model.eval()
    ranks = []
    for rows in np.array_split(np.argsort(earlier), len(ends) // _BATCH + 1):
        scores = model.full_sort_predict(_batch(events, ends[rows], earlier[rows])).numpy()
        user, age = expand_groups(earlier[rows])
        scores[user, events[ends[rows][user] - 1 - age]] = scores[:, 0] = -np.inf
        own = scores[np.arange(len(rows)), targets[rows]]
        ranks.append((scores >= own[:, None]).sum(axis=1))
    rank = np.concatenate(ranks)
    return float(np.mean(rank <= _K)), float(np.mean((rank <= _K) / np.log2(rank + 1)))


if __name__ == "__main__":
    main()
