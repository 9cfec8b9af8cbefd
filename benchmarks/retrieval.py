"""Retrieval: what it loses and gains beside scoring every item, and how it grows with a catalog.

python benchmarks/retrieval.py exhaustive BUNDLE DATA
python benchmarks/retrieval.py catalog
python benchmarks/retrieval.py related
"""

import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import click
import numpy as np
import pyarrow.parquet as pq

import dien_batch
from dien_batch._config import PRESETS
from dien_batch._storage import Location
from dien_batch.runs import Run, build_model
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Sources, choose_task

from loads import Usage, run_command, write_items, write_rows

_USERS, _EVENTS_EACH = 50_000, 50


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=click.Path(path_type=Path))
@click.argument("data", type=click.Path(path_type=Path))
def exhaustive(bundle: Path, data: Path) -> None:
    """Both as whole jobs. DATA has events.parquet, and held_out.parquet with one item a user."""
    truth = pq.read_table(data / "held_out.parquet")
    click.echo(f"| | rows scored | seconds | hit rate at 10 | NDCG at 10 |\n|{' --- |' * 5}")
    for name, flags in {"retrieved": [], "`--exhaustive`": ["--exhaustive"]}.items():
        with tempfile.TemporaryDirectory() as work:
            output = Path(work, "lists")
            seconds = _list(bundle, data / "events.parquet", output, *flags).seconds
            lists = pq.read_table(output)
            rows = json.loads((output / "_summary.json").read_text())["counts"]["rows_read"]
        ranks = lists.join(truth, ["user_id", "item_id"], join_type="inner")["rank"].to_numpy()
        hit_rate, ndcg = len(ranks) / len(truth), np.sum(1 / np.log2(ranks + 1)) / len(truth)
        click.echo(f"| {name} | {rows:,} | {seconds:.0f} | {hit_rate:.4f} | {ndcg:.4f} |")


@main.command()
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def catalog(rounds: int) -> None:
    """The whole job at two sizes of catalog, in turn. Linux only."""
    with tempfile.TemporaryDirectory() as work:
        folders = {items: Path(work, str(items)) for items in (10_000, 1_000_000)}
        for items, folder in folders.items():
            _prepare(folder, items)
        usages = [
            [
                _list(each / "bundle", each / "histories", each / "lists")
                for each in folders.values()
            ]
            for _ in range(rounds)
        ]
    click.echo(f"| items | seconds | ms a user | peak memory, GB |\n|{' --- |' * 4}")
    for items, own in zip(folders, zip(*usages, strict=True), strict=True):
        seconds, peak = median(each.seconds for each in own), max(each.peak_bytes for each in own)
        click.echo(
            f"| {items:,} | {seconds:.0f} | {1000 * seconds / _USERS:.2f} | {peak / 1e9:.1f} |"
        )


@main.command()
def related() -> None:
    """`related` for a million items, with and without a cap. Linux only."""
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        _prepare(folder, 1_000_000)
        flags = f"--model={folder / 'bundle'}", f"--output={folder / 'lists'}", "--top-k=10"
        capped = f"--available={folder / 'items.parquet'}", "--max-per=category=2"
        for kind, rules in product(["similar", "together"], [(), capped]):
            usage = run_command("related", *flags, f"--kind={kind}", *rules, "--overwrite")
            cost = f"{usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.1f} GB"
            click.echo(f"{kind}{', capped' * bool(rules)}: {cost}")


def _prepare(folder: Path, items: int) -> None:
    """The default model with its first weights, on which speed does not depend, and real counts."""
    histories, config = folder / "histories", PRESETS["default"]
    write_rows(histories, np.full(_USERS, _EVENTS_EACH), timed=True, items=items)
    write_items(folder / "items.parquet", items)
    sources = Sources.open(config, histories, folder / "items.parquet", None, None)
    data = Dataset.read(sources, config, Clock(), choose_task(config, False).split)
    statistics = data.statistics().with_typical_counts()
    model = build_model(config.model, data.catalog, data.encoders).eval()
    Run(config, data.catalog, data.encoders, model, [], 0, statistics).save(
        Location.parse(folder / "run")
    )
    dien_batch.export(folder / "run", folder / "bundle")


def _list(bundle: Path, histories: Path, output: Path, *flags: str) -> Usage:
    tables = f"--model={bundle}", f"--histories={histories}", f"--output={output}"
    options = "--top-k=10", "--exclude-seen", "--device=cpu", "--overwrite"
    return run_command("score", *tables, *options, *flags)


if __name__ == "__main__":
    main()
