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
    """Turn CSV files, JSON lines or a public data set into tables. Nothing is downloaded."""


@prepare.command(cls=Command)
@click.argument("sources", metavar="FILE|FOLDER|GLOB...", nargs=-1, required=True)
@click.option("--output", required=True, metavar="FILE.parquet", help="The file to write.")
@click.option("--names", metavar="A,B,C", help="The columns' names, if there is no header.")
@click.option("--encoding", default="utf-8", metavar="NAME", help="If it is not UTF-8.")
@click.option("--separator", help="If it is none of , ; | :: a tab or a space.")
@click.option("--quote", type=click.Choice(['"', "'", "none"]), help="The mark around values.")
@click.option("--escape", type=click.Choice(["\\"]), help="If quotes in values follow it.")
@click.option(
    "--skip-lines", type=click.IntRange(min=0), metavar="N", help="The lines above the table."
)
@click.option("--pad-short-lines", is_flag=True, help="Lines omit their empty last values.")
@click.option("--skip-bad-lines", is_flag=True, help="Go on, however many lines are left out.")
@click.option("--text", multiple=True, metavar="COLUMN", help="Keep it as text. Repeatable.")
@click.option("--number", multiple=True, metavar="COLUMN", help="Read it as numbers. Repeatable.")
@click.option("--null", multiple=True, metavar="WORD", help="Only this is missing. Repeatable.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The mark before fractions.")
@click.option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y, if dates are ambiguous.")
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
    """CSV files as one Parquet file, in their order. Ids stay text, and every line is counted."""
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
@click.option("--output", required=True, metavar="FILE.parquet", help="The file to write.")
@click.option("--explode", metavar="COLUMN", help="Write a row for each entry of this list.")
@overwrite_option
def json(sources: tuple[str, ...], output: str, explode: str | None, overwrite: bool) -> None:
    """JSON lines as one Parquet file, with a column for each value, such as properties.sku."""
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
    "--reviews", required=True, type=EXISTING_FILE, help="Such as reviews_Books_5.json.gz."
)
@click.option("--metadata", required=True, type=EXISTING_FILE, help="Such as meta_Books.json.gz.")
@tables_output_option
@click.option(
    "--negatives",
    type=click.IntRange(min=1),
    default=99,
    show_default=True,
    help="For each held-out review, drawn by popularity.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option(
    "--ranking",
    is_flag=True,
    help="As in published whole-catalog results: a day's reviews in file order, and attributes.",
)
@click.option(
    "--paper-protocol",
    is_flag=True,
    help="As in the DIEN paper's code: one target and one negative a user, and users split 90/10.",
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
    """Amazon reviews of 2014, which the DIEN paper used, or of 2018 or 2023."""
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
    """An unpacked MovieLens data set. A rating of 4 or more is a positive."""
    from dien_batch.datasets import movielens_tables, write_tables

    write_tables(lambda: movielens_tables(folder), output, overwrite)
