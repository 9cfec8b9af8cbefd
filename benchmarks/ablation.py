"""Rerun the paper's ablation: every variant of the paper preset, over several seeds.

    python benchmarks/ablation.py DATA --work FOLDER [--paper-protocol]

DATA holds events.parquet, items.parquet and candidates.parquet, as `dien-batch prepare amazon`
writes them. Finished runs are kept in the work folder, so the command can be stopped and repeated.
"""

import json
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import click
import pyarrow.parquet as pq

import dien_batch
from dien_batch.datasets import one_target_each, write_tables

# The [model] settings of each row, and the paper's AUC on Electronics and Books (tables 2 and 4).
VARIANTS = {
    "pooled history": ("pooled", "off", 0.7435, 0.7686),
    "DIN": ("din", "off", 0.7603, 0.7880),
    "two GRUs, attention pooling": ("two_grus", "off", 0.7605, 0.7890),
    "GRU + AIGRU": ("aigru", "off", 0.7606, 0.7892),
    "GRU + AGRU": ("agru", "off", 0.7628, 0.7890),
    "GRU + AUGRU": ("augru", "off", 0.7640, 0.7911),
    "DIEN: AUGRU and auxiliary loss": ("augru", "inner_product", 0.7792, 0.8453),
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--work", required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(min=2), default=3, show_default=True)
@click.option("--paper-protocol", is_flag=True, help="One target a user, as the authors did it.")
def main(data: Path, work: Path, seeds: int, paper_protocol: bool) -> None:
    keys = {"auc": "AUC", "hit_rate_at_10": "hit rate at 10"}
    if paper_protocol:
        names = "events", "items", "candidates"
        tables = {name: pq.read_table(data / f"{name}.parquet") for name in names}
        work = work / "paper-protocol"
        data, keys = work / "tables", {"auc": "AUC"}
        write_tables(lambda: one_target_each(tables, seed=0), data, overwrite=True)

    click.echo(f"| model | {' | '.join(keys.values())} | paper, Electronics | paper, Books |")
    click.echo("|" + " --- |" * (len(keys) + 3))
    for name, (evolution, auxiliary, electronics, books) in VARIANTS.items():
        results = [
            measure(data, work, evolution, auxiliary, seed, paper_protocol) for seed in range(seeds)
        ]
        figures = " | ".join(spread([result[key] for result in results]) for key in keys)
        click.echo(f"| {name} | {figures} | {electronics:.4f} | {books:.4f} |")


def measure(
    data: Path, work: Path, evolution: str, auxiliary: str, seed: int, paper_protocol: bool
) -> dict[str, Any]:
    folder = work / f"{evolution}-{auxiliary}-{seed}"
    metrics, events = folder / "metrics.json", data / "events.parquet"
    if not metrics.exists():
        dien_batch.train(
            events,
            folder / "run",
            items=data / "items.parquet",
            samples=data / "samples.parquet" if paper_protocol else None,
            preset="paper",
            config={
                "model": {"evolution": evolution, "auxiliary": auxiliary},
                "training": {"batch_size": 128} if paper_protocol else {},
            },
            seed=seed,
            overwrite=True,
        )
        dien_batch.export(folder / "run", folder / "bundle", overwrite=True)
        scorer = dien_batch.Scorer(folder / "bundle")
        scores = scorer.score(pq.read_table(data / "candidates.parquet"), pq.read_table(events))
        pq.write_table(scores.scored, folder / "scored.parquet")
        metrics.write_text(json.dumps(dien_batch.evaluate(folder / "scored.parquet")))
    return json.loads(metrics.read_text())


def spread(values: list[float]) -> str:
    return f"{mean(values):.4f} ± {stdev(values):.4f}"


if __name__ == "__main__":
    main()
