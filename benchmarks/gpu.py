"""The whole job on a card, beside the same job with an engine that returns at once.

    python benchmarks/gpu.py

The second is the most that this machine's cores can feed to any card, reading and writing included.
`dien-batch check-gpu` measures the model alone.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click

import dien_batch
from dien_batch.pipeline import _buckets
from dien_batch.scoring import Bundle, DryRunEngine, Engine, Hardware, open_engine

from loads import Load


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--users", type=click.IntRange(min=1), default=200_000, show_default=True)
def main(device: str, users: int) -> None:
    click.echo("| the job | rows/s | rows for each CPU second |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as work:
        load, folder = Load(users, preset="default"), Path(work)
        load.write(folder)
        bundle, tables = load.bundle(folder), {x: folder / x for x in ("candidates", "histories")}
        for name, opener in [(device, open_engine), ("the feed alone", _at_once)]:
            wall, cpu = time.perf_counter(), time.process_time()
            with patch.object(_buckets, "open_engine", opener):
                dien_batch.score(bundle, folder / name, **tables, device=device)
            rates = (
                load.rows / (time.perf_counter() - wall),
                load.rows / (time.process_time() - cpu),
            )
            click.echo(f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} |")


def _at_once(bundle: Bundle, hardware: Hardware) -> Engine:
    return DryRunEngine(bundle.encoders, bundle.retriever)


if __name__ == "__main__":
    main()
