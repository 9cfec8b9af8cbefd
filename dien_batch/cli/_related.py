"""`related`."""

from typing import Any

import click

import dien_batch
from dien_batch._errors import printable
from dien_batch.cli._shared import Command, with_flags
from dien_batch.options import RelatedOptions


@click.command(cls=Command)
@click.option(
    "--model",
    required=True,
    metavar="BUNDLE",
    help="Use this bundle, which `dien-batch export` wrote.",
)
@click.option("--output", required=True, metavar="DIR", help="Write the result to this folder.")
@with_flags(RelatedOptions)
def related(**flags: Any) -> None:
    """List each item's substitutes or complements, for its product page."""
    summary = dien_batch.related(**flags)
    counts = summary["counts"]
    click.echo(printable(f"Wrote {flags['output']}"))
    for name, count in [
        ("items", summary["items"]),
        ("rows written", counts["rows_written"]),
        ("short lists", counts["short_lists"]),
    ]:
        click.echo(f"  {name:<15}{count:>13,}")
