"""Training speed of the paper preset: beside torch-rechub, and as the log and catalog grow.

python benchmarks/training.py peer EVENTS.parquet ITEMS.parquet
python benchmarks/training.py scale
"""

import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import click
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch._config import PRESETS
from dien_batch._storage import PathLike
from dien_batch.runs import build_model
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Group, Sampler, Sources, Trainer, batch_loss, choose_task

from loads import run_command, time_of, write_items, write_rows
from peers import rechub_model

_PAPER = PRESETS["paper"]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("events")
@click.argument("items")
@click.option("--batches", type=click.IntRange(min=1), help="Stop after this many of the epoch.")
def peer(events: str, items: str, batches: int | None) -> None:
    """One epoch, in which both models get each batch in turn. Items have one feature."""
    data = _read(events, items)
    trainer, model = _trainer(data), rechub_model(*(field.size for field in data.catalog.fields))
    optimizer = torch.optim.Adam(model.parameters(), _PAPER.training.learning_rate)

    def peer_step(columns: dict[str, Tensor], labels: Tensor) -> None:
        scores, auxiliary_loss = model(columns)
        optimizer.zero_grad()
        (functional.binary_cross_entropy(scores, labels) + auxiliary_loss).backward()
        optimizer.step()

    ours = theirs = 0.0
    for groups in islice(_batches(data), batches):
        ours += time_of(_step, trainer, groups)
        theirs += time_of(peer_step, *_as_rows(groups, data))
    click.echo(f"dien-batch {ours:.0f} s, torch-rechub {theirs:.0f} s, ratio {theirs / ours:.1f}")


@main.command()
def scale() -> None:
    """The whole command for one epoch, then single steps in turn. Linux only."""
    with tempfile.TemporaryDirectory() as work:
        trials, lines = [], []
        for events in (1_000_000, 10_000_000):
            log, items = Path(work, f"events-{events}"), Path(work, f"items-{events}.parquet")
            write_rows(log, np.full(events // 5, 5), timed=True, items=events // 10)
            write_items(items, events // 10)
            tables = f"--events={log}", f"--items={items}", f"--output={work}/run-{events}"
            seconds, peak = run_command("train", *tables, "--preset=paper", "--epochs=1")
            lines.append(f"| {events:,} | {events // 10:,} | {seconds:.0f} | {peak / 1e9:.1f} |")
            data = _read(log, items)
            trials.append((_trainer(data), _batches(data)))
    times = [[time_of(_step, each, next(batches)) for each, batches in trials] for _ in range(200)]
    click.echo(f"| events | items | seconds | peak memory, GB | a step, ms |\n|{' --- |' * 5}")
    for line, steps in zip(lines, zip(*times, strict=True), strict=True):
        click.echo(f"{line} {1000 * median(steps):.0f} |")


def _read(events: PathLike, items: PathLike) -> Dataset:
    sources = Sources.open(_PAPER, events, items, None, None)
    return Dataset.read(sources, _PAPER, Clock(), choose_task(_PAPER, False).split)


def _trainer(data: Dataset) -> Trainer:
    model = build_model(_PAPER.model, data.catalog, data.encoders)
    return Trainer.start(model, _PAPER.training.learning_rate)


def _step(trainer: Trainer, groups: list[Group]) -> None:
    trainer.step(batch_loss(trainer.model, groups, _PAPER.training.auxiliary_weight))


def _batches(data: Dataset) -> Iterator[list[Group]]:
    sampler = Sampler(data, _PAPER.training.batch_size, "cpu")
    return sampler.batches(data.training, _PAPER.training.negatives, np.random.default_rng(0))


def _as_rows(groups: list[Group], data: Dataset) -> tuple[dict[str, Tensor], Tensor]:
    """One row for each candidate, padded only to the batch's longest history."""
    steps, copies = max(group.negatives.shape[1] for group in groups), groups[0].labels.shape[1]

    def joined(sequences: list[Tensor]) -> Tensor:
        padded = [functional.pad(each, (0, steps - each.shape[1])) for each in sequences]
        return torch.cat(padded).repeat_interleave(copies, dim=0)

    history = joined([group.inputs["history"] for group in groups])
    items = {
        "": torch.cat([group.inputs["candidates"] for group in groups]).flatten(),
        "hist_": history,
        "neg_": joined([group.negatives for group in groups]) * (history > 0),
    }
    columns = {
        prefix + name: torch.from_numpy(codes)[indices, 0]
        for prefix, indices in items.items()
        for name, codes in zip(("item", "category"), data.catalog.codes, strict=True)
    }
    labels = torch.cat([group.labels for group in groups]).flatten()
    return {**columns, "user": torch.ones_like(items[""])}, labels


if __name__ == "__main__":
    main()
