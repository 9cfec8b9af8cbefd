"""`prepare`: CSV files and public data sets as our tables."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from dien_batch.cli._shared import EXISTING_FILE, Command, overwrite_option, tables_output_option


@click.group()
def prepare() -> None:
    """Convert CSV files, JSON lines or a public data set to Parquet. Nothing is downloaded."""


@prepare.command(cls=Command)
@click.argument("sources", metavar="FILE|FOLDER|GLOB...", nargs=-1, required=True)
@click.option(
    "--output", required=True, metavar="FILE.parquet", help="Write the result to this file."
)
@click.option(
    "--names", metavar="A,B,C", help="Name the columns, if there is no header or it should change."
)
@click.option(
    "--encoding",
    default="utf-8",
    metavar="NAME",
    help="Read the files in this encoding, instead of UTF-8.",
)
@click.option(
    "--separator", help="Split lines at this text. A comma, ; | :: a tab and a space are detected."
)
@click.option(
    "--quote", type=click.Choice(['"', "'", "none"]), help="Say which character encloses values."
)
@click.option(
    "--escape",
    type=click.Choice(["\\"]),
    help="Say that a quote inside a value follows a backslash.",
)
@click.option(
    "--skip-lines",
    type=click.IntRange(min=0),
    metavar="N",
    help="Skip this many lines at the top of each file.",
)
@click.option(
    "--pad-short-lines", is_flag=True, help="Accept lines that omit their empty last values."
)
@click.option(
    "--skip-bad-lines", is_flag=True, help="Leave out malformed lines, however many there are."
)
@click.option(
    "--text", multiple=True, metavar="COLUMN", help="Keep this column as text. Repeatable."
)
@click.option(
    "--number", multiple=True, metavar="COLUMN", help="Read this column as numbers. Repeatable."
)
@click.option(
    "--null",
    multiple=True,
    metavar="WORD",
    help="Read this word, and not the usual ones, as a missing value. Repeatable.",
)
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="Read numbers with this decimal mark."
)
@click.option(
    "--date-format", metavar="FORMAT", help="Read ambiguous dates in this format, such as %d/%m/%Y."
)
@overwrite_option
def csv(
    sources: tuple[str, ...],
    output: str,
    names: str | None,
    encoding: str,
    separator: str | None,
    quote: str | None,
    escape: str | None,
    skip_lines: int | None,
    pad_short_lines: bool,
    skip_bad_lines: bool,
    text: tuple[str, ...],
    number: tuple[str, ...],
    null: tuple[str, ...],
    decimal: str | None,
    date_format: str | None,
    overwrite: bool,
) -> None:
    """Convert CSV files to one Parquet file. Rows keep their order, and ids stay text."""
    from dien_batch._storage import Location
    from dien_batch.datasets import Layout, Spelling, convert_csv
    from dien_batch.output import OutputFile

    layout = Layout(
        encoding,
        None if names is None else [name.strip() for name in names.split(",")],
        separator and separator.replace("\\t", "\t"),
        "" if quote == "none" else quote,
        escape or "",
        skip_lines,
        pad_short_lines,
    )
    spelling = Spelling(text, number, null, decimal, date_format)
    file = OutputFile(Location.parse(output), overwrite)
    with _stopping_by_exception():
        convert_csv(sources, file, layout, spelling, skip_bad_lines)


@prepare.command(cls=Command)
@click.argument("sources", metavar="FILE|FOLDER|GLOB...", nargs=-1, required=True)
@click.option(
    "--output", required=True, metavar="FILE.parquet", help="Write the result to this file."
)
@click.option("--explode", metavar="COLUMN", help="Write a row for each entry of this list.")
@overwrite_option
def json(sources: tuple[str, ...], output: str, explode: str | None, overwrite: bool) -> None:
    """Convert JSON lines to one Parquet file. A nested key becomes a column, such as cart.sku."""
    from dien_batch._storage import Location
    from dien_batch.datasets import convert_json
    from dien_batch.output import OutputFile

    with _stopping_by_exception():
        convert_json(sources, OutputFile(Location.parse(output), overwrite), explode)


@contextmanager
def _stopping_by_exception() -> Iterator[None]:
    """So that a scheduler's stop also removes the half-written output."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@prepare.command(cls=Command)
@click.option(
    "--reviews",
    required=True,
    type=EXISTING_FILE,
    help="Read the reviews from this file, such as reviews_Books_5.json.gz.",
)
@click.option(
    "--metadata",
    required=True,
    type=EXISTING_FILE,
    help="Read the items from this file, such as meta_Books.json.gz.",
)
@tables_output_option
@click.option(
    "--negatives",
    type=click.IntRange(min=1),
    default=99,
    show_default=True,
    help="Sample this many negatives, by popularity, for each held-out review.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed the sampling."
)
@click.option(
    "--ranking",
    is_flag=True,
    help="Match published full-ranking results: keep a day's reviews in file order, and add "
    "the items' attributes.",
)
@click.option(
    "--paper-protocol",
    is_flag=True,
    help="Match the DIEN paper's code: one target and one negative per user, and a 90/10 split "
    "of the users.",
)
@overwrite_option
def amazon(
    reviews: Path,
    metadata: Path,
    output: Path,
    negatives: int,
    seed: int,
    ranking: bool,
    paper_protocol: bool,
    overwrite: bool,
) -> None:
    """Convert the Amazon reviews of 2014, which the DIEN paper used, or of 2018 or 2023."""
    from dien_batch.datasets import Tables, amazon_tables, one_target_each, write_tables

    def make() -> Tables:
        tables = amazon_tables(reviews, metadata, negatives, seed, ranking)
        return one_target_each(tables, seed) if paper_protocol else tables

    write_tables(make, output, overwrite)


@prepare.command(cls=Command)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@tables_output_option
@overwrite_option
def movielens(folder: Path, output: Path, overwrite: bool) -> None:
    """Convert an unpacked MovieLens data set. A rating of 4 or more is a positive."""
    from dien_batch.datasets import movielens_tables, write_tables

    write_tables(lambda: movielens_tables(folder), output, overwrite)
