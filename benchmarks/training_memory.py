"""The peak memory of `dien-batch train`, for one epoch on generated logs of several sizes.

    python benchmarks/training_memory.py --events 5000000 --events 50000000
    python benchmarks/training_memory.py --clicks --events 2000000 --events 20000000

Memory is the process's anonymous pages, read every 10 ms: all but the files that it maps. Disk is
the size of those that are shards. The network is small, or the epoch would take hours. Linux only.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loads import numbered_ids, write_items

_ITEMS, _EVENTS_EACH, _FILE_ROWS = 1_000_000, 20, 1_000_000
_CONFIG = """
[model]
embedding_size = 8
state_width = 8
max_history = 5
head_sizes = [16]

[training]
batch_size = 8192
negatives = 2
shared_negatives = 32
"""


@click.command(help=__doc__)
@click.option("--events", type=click.IntRange(min=10_000), multiple=True, required=True)
@click.option("--folder", type=click.Path(exists=True), default=".", help="On a disk with room.")
@click.option("--clicks", is_flag=True, help="The rows are impressions, of 100,000 items.")
def main(events: tuple[int, ...], folder: str, clicks: bool) -> None:
    items, role = (_ITEMS // 10, "samples") if clicks else (_ITEMS, "events")
    click.echo(
        f"| events | users | CPU minutes | peak memory, GB | peak disk, GB |\n|{' --- |' * 5}"
    )
    for count in events:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            work = Path(name).resolve()
            write_events(work / "events", count, items, clicks)
            write_items(work / "items.parquet", items)
            (work / "config.toml").write_text(_CONFIG)
            seconds, memory, disk = _train(work, role)
        click.echo(
            f"| {count:,} | {count // _EVENTS_EACH:,} | {seconds / 60:.1f} "
            f"| {memory / 1e9:.2f} | {disk / 1e9:.1f} |"
        )


def write_events(folder: Path, count: int, items: int, clicks: bool) -> None:
    """A year in order of time, with ids as text. Popularity has a long tail, and half of a user's
    events are among a thousand items of their own taste.
    """
    folder.mkdir()
    rng, year = np.random.default_rng(0), 365 * 86_400_000
    for first in range(0, count, _FILE_ROWS):
        rows = np.arange(first, min(first + _FILE_ROWS, count))
        users = rng.integers(count // _EVENTS_EACH, size=len(rows))
        popular = (items * rng.random(len(rows)) ** 3).astype(np.int64)
        liked = users % (items // 1000) * 1000 + rng.integers(1000, size=len(rows))
        columns = {
            "user_id": numbered_ids("user-", users),
            "item_id": numbered_ids("item-", np.where(rng.random(len(rows)) < 0.5, popular, liked)),
            "timestamp": pa.array(1_700_000_000_000 + rows * (year // count), pa.timestamp("ms")),
        }
        if clicks:
            columns["label"] = pa.array(rng.random(len(rows)) < 0.02 + users % 10 / 50)
        pq.write_table(pa.table(columns), folder / f"{first:012}.parquet")


def _train(work: Path, role: str) -> tuple[float, int, int]:
    """The CPU seconds of the whole command, and its peak bytes of memory and of shards."""
    tables = f"--{role}={work / 'events'}", f"--items={work / 'items.parquet'}"
    settings = f"--config={work / 'config.toml'}", "--epochs=1", "--device=cpu", "--workers=1"
    launch = sys.executable, "-c", "from dien_batch.cli._main import main; main()"
    command = [*launch, "train", *tables, *settings, f"--output={work / 'run'}"]
    before, memory, disk = os.times(), 0, 0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        own = Path("/proc", str(process.pid))
        for look in itertools.count():
            if process.poll() is not None:
                break
            with suppress(OSError, IndexError):  # it has just ended, or closed a file
                status = (own / "status").read_text()
                memory = max(memory, 1024 * int(status.split("RssAnon:")[1].split()[0]))
                if look % 100 == 0:
                    files = [x.stat() for x in (own / "fd").iterdir()]
                    disk = max(
                        disk, sum({x.st_ino: x.st_size for x in files if not x.st_nlink}.values())
                    )
            time.sleep(0.01)
    assert process.returncode == 0
    return sum(os.times()[2:4]) - sum(before[2:4]), memory, disk


if __name__ == "__main__":
    main()
