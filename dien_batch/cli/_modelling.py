"""`train`, `export` and `refresh`: the commands that write a model."""

from typing import Any

import click

import dien_batch
from dien_batch.cli._allocator import reuse_freed_memory
from dien_batch.cli._shared import (
    Command,
    network_option,
    output_option,
    overwrite_option,
    show,
    with_flags,
)
from dien_batch.options import ReadOptions, RefreshLimits, RefreshOptions, TrainLimits, TrainOptions


@click.command(cls=Command)
@output_option("RUN", "run")
@with_flags(TrainOptions, ReadOptions, TrainLimits)
def train(output: str, **flags: Any) -> None:
    """Train a model on an event log, or on labelled impressions."""
    reuse_freed_memory()  # before Arrow is imported
    from dien_batch.training import is_first_process

    dien_batch.train(output=output, **flags)
    if is_first_process():
        show(f"Wrote the run to {output}; open report.html in it to see how it went.")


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
@output_option("BUNDLE", "bundle")
@network_option
@overwrite_option
def export(run: str, output: str, **flags: Any) -> None:
    """Export a run to ONNX, and check it against PyTorch."""
    dien_batch.export(run, output, **flags)
    show(f"Wrote the bundle to {output}.")


@click.command(cls=Command)
@click.argument("bundle")
@output_option("NEW", "updated bundle")
@with_flags(RefreshOptions, ReadOptions, RefreshLimits)
def refresh(bundle: str, output: str, **flags: Any) -> None:
    """Update a bundle's event counts and add its new items, without training."""
    dien_batch.refresh(bundle, output, **flags)
    show(f"Wrote the bundle to {output}.")
