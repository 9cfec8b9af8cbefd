"""What a click model's counted signals cost: to refresh, and to score with. Linux only.

python benchmarks/signals.py refresh
python benchmarks/signals.py scoring
"""

import tempfile
from pathlib import Path
from statistics import median

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dien_batch

from loads import ITEMS, Load, run_command, run_job, write_items

_MILLION, _DAY = 1_000_000, 86_400_000
_ACTIONS = pa.array(["skip", "click", "long_view"])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def refresh() -> None:
    """A million new events, for a bundle that has counted a million items."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        bundle = _bundle(work, _MILLION, signals=True)
        for day in (10, 11):  # the first refresh gives every item its counters
            pq.write_table(_events(_MILLION, _MILLION, day, 1), work / "events.parquet")
            flags = f"--events={work / 'events.parquet'}", f"--output={bundle}", "--overwrite"
            seconds, peak = run_command("refresh", bundle, *flags)
    click.echo(f"{seconds:.1f} s, {peak / 1e9:.2f} GB")


@main.command()
@click.option("--users", type=click.IntRange(min=1), default=50_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def scoring(users: int, rounds: int) -> None:
    """The whole job on the standard load, with the same network, with and without signals."""
    with tempfile.TemporaryDirectory() as folder:
        work, load = Path(folder), Load(users)
        load.write(work)
        for file in (work / "histories").iterdir():
            file.unlink()
        pq.write_table(
            _events(users * load.steps, ITEMS, 0, 10, users), work / "histories" / "0.parquet"
        )
        bundles = [_bundle(work / str(signals), ITEMS, signals) for signals in (False, True)]
        times = [[run_job(bundle, work).seconds for bundle in bundles] for _ in range(rounds)]
    bare, full = (load.rows / median(own) for own in zip(*times, strict=True))
    click.echo(f"Rows a second: {bare:,.0f} without, {full:,.0f} with, ratio {full / bare:.2f}")


def _bundle(work: Path, items: int, signals: bool) -> Path:
    """Trained for a moment only, since speed does not depend on the weights."""
    work.mkdir(exist_ok=True)
    write_items(work / "items.parquet", items)
    events = _events(2 * ITEMS, ITEMS, 0, 10, users=1000)
    dien_batch.train(
        events,
        work / "run",
        samples=events.append_column("label", [np.arange(len(events)) % 3 == 1]),
        items=work / "items.parquet",
        config={"features": {"event": ["action"]}, "model": {"signals": signals}},
        epochs=1,
    )
    dien_batch.export(work / "run", work / "bundle")
    return work / "bundle"


def _events(count: int, items: int, first_day: int, days: int, users: int = 100_000) -> pa.Table:
    rng = np.random.default_rng(first_day)
    times = (20_000 + first_day) * _DAY + rng.integers(days * _DAY, size=count)
    return pa.table(
        {
            "user_id": np.char.mod("user-%08d", rng.permutation(count) % users),
            "item_id": np.char.mod("item-%08d", rng.permutation(count) % items),
            "timestamp": pa.array(times, pa.timestamp("ms")),
            "action": _ACTIONS.take(rng.integers(len(_ACTIONS), size=count)),
        }
    )


if __name__ == "__main__":
    main()
