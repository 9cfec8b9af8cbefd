"""The whole job on a card, beside the same job on the CPU and with an engine that returns at once.

    python benchmarks/gpu.py

The last is the most that this machine's cores can feed to any card, reading and writing included.
`dien-batch check-gpu` measures the model alone.
"""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

import dien_batch
from dien_batch.pipeline import _buckets
from dien_batch.scoring import Bundle, DryRunEngine, Engine, Hardware

from loads import Load


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--users", type=click.IntRange(min=1), default=200_000, show_default=True)
@click.option("--threads", type=click.IntRange(min=1), help="By default, one for each core.")
def main(device: str, users: int, threads: int | None) -> None:
    click.echo("| job | engine | rows/s | rows for each CPU second |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as work:
        load, folder = Load(users, preset="default"), Path(work)
        load.write(folder)
        bundle = load.bundle(folder)
        beam_options = [f"--direct_num_workers={threads}"] if threads else []

        def measure(job: str, engine: str, **flags: Any) -> None:
            output, histories = folder / f"{job}, {engine}", folder / "histories"
            wall, cpu = time.perf_counter(), time.process_time()
            summary = dien_batch.score(
                bundle, output, histories=histories, beam_options=beam_options, **flags
            )
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            assert summary
            rows = summary["counts"]["rows_read"]
            click.echo(f"| {job} | {engine} | {rows / wall:,.0f} | {rows / cpu:,.0f} |")

        given, candidates = f"{load.candidates} given candidates", folder / "candidates"
        for each in dict.fromkeys([device, "cpu"]):
            measure(given, each, candidates=candidates, device=each)
            measure("lists of 10", each, top_k=10, device=each)
        with patch.object(_buckets, "open_engine", _at_once):
            measure(given, "the feed alone", candidates=candidates, device="cpu")


def _at_once(bundle: Bundle, hardware: Hardware) -> Engine:
    return DryRunEngine(bundle.encoders, bundle.retriever)


if __name__ == "__main__":
    main()
