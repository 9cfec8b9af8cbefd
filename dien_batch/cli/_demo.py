"""`demo`: every step on generated data, by the commands that a user would type."""

import shlex
import tempfile
from contextlib import nullcontext
from pathlib import Path

import click

from dien_batch._errors import DienError
from dien_batch.cli._evaluation import backtest, evaluate
from dien_batch.cli._modelling import export, train
from dien_batch.cli._scoring import score
from dien_batch.cli._shared import LOCAL_FOLDER, Command


@click.command(cls=Command)
@click.option("--output", type=LOCAL_FOLDER, help="Keep all the files in this new folder.")
@click.option(
    "--users",
    type=click.IntRange(min=50),
    default=3000,
    show_default=True,
    help="Generate this many users.",
)
def demo(output: Path | None, users: int) -> None:
    """Train, export, score, evaluate and backtest on generated data."""
    from dien_batch.datasets import drifting_interests, write_tables

    if output and output.exists() and any(output.iterdir()):
        raise DienError(f"{output} is not empty. Choose another --output.")
    with nullcontext(output) if output else tempfile.TemporaryDirectory(prefix="dien-demo-") as at:
        folder = Path(at)
        click.secho(f"Generating {users:,} shoppers whose interests drift", bold=True)
        write_tables(lambda: drifting_interests(users), folder, overwrite=False)
        events, items = folder / "events.parquet", folder / "items.parquet"
        run, bundle, scored = folder / "run", folder / "bundle", folder / "scored"

        tables = "--events", events, "--items", items
        _run(train, *tables, "--scored-every", 0, "--epochs", 5, "--output", run)
        _run(export, run, "--output", bundle)
        job = "--model", bundle, "--histories", events
        _run(score, *job, "--candidates", folder / "candidates.parquet", "--output", scored)
        _run(evaluate, scored)
        _show_one_user(events, items, scored)
        report = ["--items", items, "--report", folder / "backtest.html"] if output else []
        _run(backtest, *job, "--truth", folder / "held_out.parquet", *report)


def _run(command: click.Command, *arguments: object) -> None:
    words = list(map(str, arguments))
    click.secho(f"\n$ dien-batch {command.name} {shlex.join(words)}", bold=True)
    # This skips our own `Command.invoke`, since the demo's has already set up the log.
    click.Command.invoke(command, command.make_context(command.name, words))


def _show_one_user(events_file: Path, items_file: Path, scored_folder: Path) -> None:
    import pyarrow.parquet as pq

    events = pq.read_table(events_file)
    user = events["user_id"][0].as_py()
    items = pq.read_table(items_file).to_pydict()
    category = dict(zip(items["item_id"], items["category"], strict=True))
    own = [("user_id", "=", user)]
    history = pq.read_table(events_file, filters=own).sort_by("timestamp")["item_id"].to_pylist()
    best = pq.read_table(scored_folder, filters=own).sort_by([("score", "descending")])

    click.secho(f"\nTop items for {user}", bold=True)
    click.echo(f"  latest events: {' > '.join(category[item] for item in history[-8:])}")
    for rank, row in enumerate(best[:10].to_pylist(), start=1):
        note = "  <- what they chose next" if row["label"] else ""
        item = row["item_id"]
        click.echo(f"  {rank:>2}. {item}  {category[item]:<10}{row['score']:.3f}{note}")
