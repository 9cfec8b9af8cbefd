"""The job's time and peak memory with one heavy user, and for audiences.

    python benchmarks/scale.py

The model reads only ten events, so that its steady work does not hide how the join grows.
Linux only.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet as pq

from loads import ITEMS, Load, run_command, run_job, write_items, write_rows

_HEAVY = 2_000_000


@click.command(help=__doc__)
@click.option(
    "--users",
    type=click.IntRange(min=1),
    default=50_000,
    show_default=True,
    help="Of the standard load.",
)
def main(users: int) -> None:
    def usual(count: int) -> tuple[np.ndarray, np.ndarray]:
        return np.full(count, 100), np.full(count, 50)

    candidates, events = usual(1000)
    top_k = ["--top-k=10"]
    cases = [
        ("standard", *usual(users), []),
        ("one user has 2M candidates", np.append(candidates, _HEAVY), np.append(events, 50), top_k),
        ("one user has 2M events", np.append(candidates, 100), np.append(events, _HEAVY), top_k),
    ]
    click.echo(f"| load | candidates | events | seconds | peak memory, GB |\n|{' --- |' * 5}")
    with tempfile.TemporaryDirectory() as work:
        for name, candidates, events, flags in cases:
            # The heavy user's items must all differ, or few of their rows would reach the model.
            load = Load(users, steps=10, items=_HEAVY + 500_000 if flags else ITEMS)
            with tempfile.TemporaryDirectory() as folder:
                tables = Path(folder)
                write_rows(tables / "candidates", candidates, timed=False, items=load.items)
                write_rows(tables / "histories", events, timed=True, items=load.items)
                seconds, peak = run_job(load.bundle(Path(work)), tables, *flags)
                written = pq.read_table(tables / "scored", columns=["score"]).num_rows
                assert written == (10 * len(candidates) if flags else candidates.sum())
            click.echo(
                f"| {name} | {candidates.sum():,} | {events.sum():,} "
                f"| {seconds:.0f} | {peak / 1e9:.2f} |"
            )
        _audiences(Path(work), 20 * users)


def _audiences(work: Path, users: int) -> None:
    """`--top-users 1000` for 20 items, with ten events a user."""
    write_rows(work / "histories", np.full(users, 10), timed=True)
    write_items(work / "campaign.parquet", 20)
    tables = f"--histories={work / 'histories'}", f"--available={work / 'campaign.parquet'}"
    model = f"--model={Load(users, steps=10).bundle(work)}", "--device=cpu"
    seconds, peak = run_command(
        "score", *model, *tables, "--top-users=1000", f"--output={work / 'top'}"
    )
    assert pq.read_table(work / "top").num_rows == 20 * min(users, 1000)
    click.echo(
        f"| 20 items' best 1,000 of {users:,} users | {20 * users:,} | {10 * users:,} "
        f"| {seconds:.0f} | {peak / 1e9:.2f} |"
    )


if __name__ == "__main__":
    main()
