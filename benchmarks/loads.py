"""Generated work for the benchmarks: string ids, rows shuffled."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

ITEMS, CATEGORIES = 10_000, 100
_FILE_ROWS = 2_500_000
# Linux's count of a child's peak memory starts at its parent's, so the child reports its own.
_LAUNCH = """
from dien_batch.cli._main import main
main(standalone_mode=False)
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@dataclass(frozen=True)
class Load:
    """The size of a scoring job, and of its model."""

    users: int
    candidates: int = 100
    steps: int = 50
    attention: str = "bilinear"
    preset: str = "paper"
    items: int = ITEMS
    lengths: tuple[int, ...] = ()
    """Of the users' histories, repeated as needed. Without them, each has `steps` events."""
    in_lists: bool = False
    """Whether the histories have one row for each user, with a list of items."""

    @property
    def rows(self) -> int:
        return self.users * self.candidates

    def history_lengths(self, users: int) -> np.ndarray:
        return np.resize(self.lengths or self.steps, users)

    def write(self, folder: Path) -> None:
        if self.in_lists:
            write_lists(folder / "histories", self.users, self.steps, self.items)
        else:
            write_rows(folder / "histories", self.history_lengths(self.users), True, self.items)
        write_rows(folder / "candidates", np.full(self.users, self.candidates), False, self.items)

    def bundle(self, work: Path) -> Path:
        """Trained for a moment only, since speed does not depend on the weights."""
        folder = work / f"{self.preset}-{self.attention}-{self.steps}-{self.items}"
        if not (folder / "bundle").exists():
            write_rows(folder / "events", np.full(100, 10), timed=True)
            write_items(folder / "items.parquet", self.items)
            config = folder / "config.toml"
            config.write_text(
                f'[model]\nattention = "{self.attention}"\nmax_history = {self.steps}\n'
            )
            tables = f"--events={folder / 'events'}", f"--items={folder / 'items.parquet'}"
            settings = f"--preset={self.preset}", f"--config={config}", "--epochs=1"
            run_command("train", *tables, *settings, f"--output={folder / 'run'}", "--overwrite")
            run_command("export", folder / "run", f"--output={folder / 'bundle'}")
        return folder / "bundle"


def write_rows(folder: Path, counts: np.ndarray, timed: bool, items: int = ITEMS) -> None:
    """`counts[user]` rows for each user. Up to the catalog's size, a user's items all differ."""
    rng = np.random.default_rng(int(timed))
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    order = rng.permutation(len(owners))
    firsts = rng.integers(items, size=len(counts))
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(np.array_split(order, -(-len(order) // _FILE_ROWS))):
        # Equal rows would be scored only once, which would flatter the job.
        columns = {
            "user_id": numbered_ids("user-", owners[rows]),
            "item_id": numbered_ids("item-", (firsts[owners[rows]] + 7919 * rows) % items),
        }
        if timed:
            columns["timestamp"] = pa.array(
                rng.integers(10**12, 2 * 10**12, len(rows)), pa.timestamp("ms")
            )
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=500_000)


def write_lists(folder: Path, users: int, steps: int, items: int) -> None:
    rng = np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    for number, own in enumerate(
        np.array_split(rng.permutation(users), users * steps // _FILE_ROWS + 1)
    ):
        events = numbered_ids("item-", rng.integers(items, size=len(own) * steps))
        history = pa.ListArray.from_arrays(np.arange(len(own) + 1) * steps, events)
        table = pa.table({"user_id": numbered_ids("user-", own), "history": history})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=10_000)


def write_items(file: Path, items: int) -> None:
    numbers = np.arange(items)
    pq.write_table(
        pa.table({"item_id": numbered_ids("item-", numbers), "category": numbers % CATEGORIES}),
        file,
    )


def time_of(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


class Usage(NamedTuple):
    """What a command cost."""

    seconds: float
    peak_bytes: int


def run_command(*words: object) -> Usage:
    """`dien-batch` as a process of its own, start-up included. In a checkout, it is that one's."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCH, *map(str, words)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return Usage(time.perf_counter() - started, 1024 * int(output.split()[-2]))


def run_job(bundle: Path, tables: Path, *flags: object, device: str = "cpu") -> Usage:
    return run_command(
        "score",
        f"--model={bundle}",
        f"--candidates={tables / 'candidates'}",
        f"--histories={tables / 'histories'}",
        f"--output={tables / 'scored'}",
        f"--device={device}",
        "--overwrite",
        *flags,
    )


def numbered_ids(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(
        prefix, pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 8, "0"), ""
    )
