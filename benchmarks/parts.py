"""What each part of the default model adds to its lists.

    python benchmarks/parts.py RUN DATA [--items items.parquet]

RUN was trained on DATA/events.parquet, and DATA/held_out.parquet is the truth. Each row takes parts
out of that one run. Where a row has a blend, it is fitted again, on the run's own validation split.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import torch
from scipy import sparse

import dien_batch
from dien_batch._storage import Location
from dien_batch.model import Blend, NextItemDIEN
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Run
from dien_batch.tables import Clock
from dien_batch.training import Dataset, HeldOut, Sources, choose_task


class Parts(NamedTuple):
    """What a row keeps. Popularity is always there."""

    interest: bool = True
    head: bool = True
    blend: bool = True
    covisitation: bool = True


ROWS = {
    "no network: a blend of the counts alone": Parts(interest=False, head=False),
    "the interest vector": Parts(head=False, blend=False),
    "+ AUGRU and head: the network alone": Parts(blend=False),
    "+ the blend, with own items and recent popularity": Parts(covisitation=False),
    "+ co-visitation: the default model": Parts(),
    "the default model without AUGRU and head": Parts(head=False),
}


@click.command(help=__doc__)
@click.argument("folder", metavar="RUN")
@click.argument("tables", metavar="DATA", type=click.Path(file_okay=False, path_type=Path))
@click.option("--items", help="The item table that the run was trained with.")
def main(folder: str, tables: Path, items: str | None) -> None:
    run, events = Run.load(Location.parse(folder)), tables / "events.parquet"
    sources = Sources.open(run.config, events, items, None, None)
    data = Dataset.read(sources, run.config, Clock(), choose_task(run.config, False).split)
    click.echo("| | hit rate at 10 | NDCG at 10 |\n| --- | --- | --- |")
    for name, parts in ROWS.items():
        with tempfile.TemporaryDirectory() as work:
            _reduced(run, data, parts).save(Location.parse(work) / "run")
            dien_batch.export(Path(work, "run"), Path(work, "bundle"))
            result = dien_batch.backtest(
                Path(work, "bundle"),
                histories=events,
                truth=tables / "held_out.parquet",
                exclude_seen=True,
            )["methods"]["model"]
        click.echo(f"| {name} | {result['hit_rate']:.4f} | {result['ndcg']:.4f} |")


@torch.no_grad()
def _reduced(run: Run, data: Dataset, parts: Parts) -> Run:
    if parts == Parts():
        return run
    model = copy.deepcopy(run.model)
    assert isinstance(model, NextItemDIEN)
    # With no item vectors, every affinity is 0; with no last layer, every correction.
    for module, kept in [(model.items, parts.interest), (model.head.output, parts.head)]:
        for weight in () if kept else module.parameters():
            weight.zero_()
    model.blend = Blend(run.encoders.signal_columns)
    if parts.blend:
        held_out = HeldOut(data)
        held_out.statistics = _counted(data, parts, with_held_out=False)
        model.blend = held_out.choose_blend(model)[0]
    statistics = _counted(data, parts, with_held_out=True).with_typical_counts()
    return replace(run, model=model, statistics=statistics)


def _counted(data: Dataset, parts: Parts, with_held_out: bool) -> ItemStatistics:
    statistics = data.statistics(with_held_out)
    if parts.covisitation:
        return statistics
    empty = sparse.csr_array(statistics.covisitation.shape, dtype="float32")
    return replace(statistics, covisitation=empty, transitions=empty)


if __name__ == "__main__":
    main()
