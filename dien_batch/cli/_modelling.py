"""`train`, `export`, `refresh` and `evaluate`."""

import json
import os
from typing import Any

import click

import dien_batch
from dien_batch.cli._process import reuse_freed_memory
from dien_batch.cli._shared import (
    Command,
    column_option,
    network_option,
    overwrite_option,
    with_flags,
)
from dien_batch.options import ReadOptions, RefreshLimits, RefreshOptions, TrainLimits, TrainOptions


@click.command(cls=Command)
@click.option("--output", required=True, metavar="RUN", help="Write the result to this folder.")
@with_flags(TrainOptions, ReadOptions, TrainLimits)
def train(output: str, **arguments: Any) -> None:
    """Train a model on an event log, or on labelled impressions."""
    reuse_freed_memory()
    dien_batch.train(output=output, **arguments)
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0":
        click.echo(f"Wrote the run to {output}; open report.html in it to see how it went.")


@click.command(cls=Command)
@click.argument("run")
@click.option("--items", metavar="P", help="Give the new items of this item table an embedding.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"]),
    default="fp32",
    show_default=True,
    help="Export at this precision. fp16 is for GPUs, and is checked with a wider tolerance.",
)
@click.option("--output", required=True, metavar="BUNDLE", help="Write the result to this folder.")
@network_option
@overwrite_option
def export(run: str, output: str, **arguments: Any) -> None:
    """Export a run to ONNX, and check it against PyTorch."""
    dien_batch.export(run, output, **arguments)
    click.echo(f"Wrote the bundle to {output}.")


@click.command(cls=Command)
@click.argument("bundle")
@click.option("--output", required=True, metavar="NEW", help="Write the result to this folder.")
@with_flags(RefreshOptions, ReadOptions, RefreshLimits)
def refresh(bundle: str, output: str, **arguments: Any) -> None:
    """Update a bundle's event counts and add its new items, without training."""
    dien_batch.refresh(bundle, output, **arguments)
    click.echo(f"Wrote the bundle to {output}.")


@click.command(cls=Command)
@click.argument("scored", metavar="DIR")
@click.option(
    "-k",
    "--k",
    "k",
    type=click.IntRange(min=1),
    default=10,
    show_default=True,
    help="Compute hit rate and NDCG over the top K items.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--group-by",
    metavar="COLUMN",
    help="Rank per user and value of this column, such as a request id.",
)
@column_option
def evaluate(scored: str, as_json: bool, **arguments: Any) -> None:
    """Show the metrics of a scored table that has labels."""
    metrics = dien_batch.evaluate(scored, **arguments)
    if as_json:
        click.echo(json.dumps(metrics, indent=2))
        return
    for key, value in metrics.items():
        name = key.replace("_", " ").replace("auc", "AUC").replace("ndcg", "NDCG")
        shown = (
            "undefined"
            if value is None
            else format(value, "," if isinstance(value, int) else ".4f")
        )
        click.echo(f"  {name:<18}{shown:>10}")
