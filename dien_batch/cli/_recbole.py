"""`recbole`: training in RecBole, and importing its checkpoints and data sets."""

from pathlib import Path

import click

from dien_batch._errors import DienError
from dien_batch.cli._shared import (
    EXISTING_FILE,
    Command,
    output_option,
    overwrite_option,
    tables_output_option,
)

_dataset_option = click.option(
    "--dataset",
    required=True,
    metavar="NAME",
    help="Read this data set under RecBole's data_path, or this folder of atomic files.",
)
_config_option = click.option(
    "--config", type=EXISTING_FILE, metavar="FILE.yaml", help="Read these RecBole settings."
)


@click.group()
def recbole() -> None:
    """Train in RecBole, or import its checkpoints and data sets."""


@recbole.command(cls=Command)
@_dataset_option
@_config_option
@click.option("--epochs", type=click.IntRange(min=1), help="Train for at most this many epochs.")
@output_option("RUN", "run")
@overwrite_option
def train(
    dataset: str, config: Path | None, epochs: int | None, output: str, overwrite: bool
) -> None:
    """Train dien-batch's DIEN with RecBole's trainer."""
    from dien_batch.datasets import AtomicDataset
    from dien_batch.plugins.recbole import train_in_recbole

    changes = {"epochs": epochs} if epochs else {}
    metrics = train_in_recbole(AtomicDataset.find(dataset, config), output, changes, overwrite)
    for name, value in metrics.items():
        click.echo(f"  test {name:<16}{value:.4f}")
    click.echo(f"Wrote the run to {output}.")


@recbole.command("import", cls=Command)
@click.argument("checkpoint", type=EXISTING_FILE, metavar="FILE.pth")
@click.option("--trust-pickle", is_flag=True, help="Accept that opening the file can run code.")
@output_option("RUN", "run")
@overwrite_option
def import_(checkpoint: Path, trust_pickle: bool, output: str, overwrite: bool) -> None:
    """Convert a checkpoint of the DIENBatch plugin, or of RecBole's own DIEN, to a run."""
    if not trust_pickle:
        raise DienError(
            f"{checkpoint} is a pickle, and opening it can run any code on this machine. "
            "If you made it, or trust whoever did, add --trust-pickle."
        )
    from dien_batch.plugins.recbole import import_checkpoint

    import_checkpoint(checkpoint, output, overwrite)
    click.echo(f"Wrote the run to {output}.")


@recbole.command(cls=Command)
@_dataset_option
@_config_option
@tables_output_option
@overwrite_option
def convert(dataset: str, config: Path | None, output: Path, overwrite: bool) -> None:
    """Convert RecBole's atomic files to Parquet tables of events, items and users."""
    from dien_batch.datasets import AtomicDataset, write_tables

    write_tables(AtomicDataset.find(dataset, config).tables, output, overwrite)
