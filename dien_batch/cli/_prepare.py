"""`prepare`: converting CSV files, JSON lines and public data sets to Parquet."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dien_batch.cli._shared import (
    EXISTING_FILE,
    Command,
    output_option,
    overwrite_option,
    tables_output_option,
    with_flags,
)
from dien_batch.options import AmazonOptions, CsvOptions, read_flags

if TYPE_CHECKING:
    from dien_batch.output import OutputFile


@click.group()
def prepare() -> None:
    """Convert CSV files, JSON lines or a public data set to Parquet. Nothing is downloaded."""


@prepare.command(cls=Command)
@click.argument("sources", metavar="FILE|FOLDER|GLOB...", nargs=-1, required=True)
@output_option("FILE.parquet", "table")
@with_flags(CsvOptions)
@overwrite_option
def csv(sources: tuple[str, ...], output: str, overwrite: bool, **flags: Any) -> None:
    """Convert CSV files to one Parquet file. Rows keep their order, and ids stay text."""
    from dien_batch.datasets import convert_csv

    with _output_file(output, overwrite) as file:
        convert_csv(sources, file, read_flags(CsvOptions, flags))


@prepare.command(cls=Command)
@click.argument("sources", metavar="FILE|FOLDER|GLOB...", nargs=-1, required=True)
@output_option("FILE.parquet", "table")
@click.option("--explode", metavar="COLUMN", help="Write a row for each entry of this list.")
@overwrite_option
def json(sources: tuple[str, ...], output: str, explode: str | None, overwrite: bool) -> None:
    """Convert JSON lines to one Parquet file. A nested key becomes a column, such as cart.sku."""
    from dien_batch.datasets import convert_json

    with _output_file(output, overwrite) as file:
        convert_json(sources, file, explode)


@contextmanager
def _output_file(path: str, overwrite: bool) -> Iterator["OutputFile"]:
    """Meanwhile SIGTERM raises an exception, so that the half-written file is removed."""
    from dien_batch._storage import Location
    from dien_batch.output import OutputFile

    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield OutputFile(Location.parse(path), overwrite)
    finally:
        signal.signal(signal.SIGTERM, before)


@prepare.command(cls=Command)
@click.option(
    "--reviews", required=True, type=EXISTING_FILE, help="Read the reviews from this JSON file."
)
@click.option(
    "--metadata", required=True, type=EXISTING_FILE, help="Read the products from this JSON file."
)
@tables_output_option
@with_flags(AmazonOptions)
@overwrite_option
def amazon(reviews: Path, metadata: Path, output: Path, overwrite: bool, **flags: Any) -> None:
    """Convert the Amazon reviews of 2014, which the DIEN paper used, or of 2018 or 2023."""
    from dien_batch.datasets import amazon_tables, write_tables

    options = read_flags(AmazonOptions, flags)
    write_tables(lambda: amazon_tables(reviews, metadata, options), output, overwrite)


@prepare.command(cls=Command)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@tables_output_option
@overwrite_option
def movielens(folder: Path, output: Path, overwrite: bool) -> None:
    """Convert an unpacked MovieLens data set. A rating of 4 or more is a positive."""
    from dien_batch.datasets import movielens_tables, write_tables

    write_tables(lambda: movielens_tables(folder), output, overwrite)
