"""Generated tables and models for the benchmarks of speed and memory. All ids are strings."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.measuring import run_command

ITEMS, CATEGORIES, STEPS = 10_000, 100, 50
EVENTS_PER_USER = 20  # in `write_log`
_FILE_ROWS = 2_500_000
_START_MS, _YEAR_MS = 1_700_000_000_000, 365 * 86_400_000


@dataclass(frozen=True)
class Load:
    """The size of a scoring job, and the model that it uses."""

    users: int
    candidates: int = 100
    """For each user, who also has `STEPS` events."""
    items: int = ITEMS
    preset: str = "paper"
    nested: bool = False
    """Whether each history is one row, with a list of items."""

    @property
    def rows(self) -> int:
        return self.users * self.candidates

    def write(self, folder: Path) -> None:
        if self.nested:
            _write_nested_histories(folder / "histories", self.users, self.items)
        else:
            write_histories(folder, np.full(self.users, STEPS), self.items)
        write_candidates(folder, np.full(self.users, self.candidates), self.items)


def make_bundle(work: Path, preset: str = "paper", items: int = ITEMS, steps: int = STEPS) -> Path:
    """A model that reads `steps` events. It hardly trains, since speed does not depend on that.

    Its run is the folder `run` beside it.
    """
    folder = work / f"{preset}-{items}-{steps}"
    run, bundle, config = folder / "run", folder / "bundle", folder / "config.toml"
    if not bundle.exists():
        write_histories(folder, np.full(100, 10), min(items, ITEMS))
        write_items(folder / "items.parquet", items)
        config.write_text(f"[model]\nmax_history = {steps}\n")
        tables = {"events": folder / "histories", "items": folder / "items.parquet"}
        run_command("train", **tables, preset=preset, config=config, epochs=1, output=run)
        run_command("export", run, output=bundle)
    return bundle


def write_items(file: Path, items: int) -> None:
    numbers = np.arange(items)
    pq.write_table(
        pa.table({"item_id": _ids("item", numbers), "category": numbers % CATEGORIES}), file
    )


def write_histories(folder: Path, counts: np.ndarray, items: int = ITEMS) -> None:
    """`counts[user]` events for each user, in random order, at random times within a year."""
    _write_shuffled_rows(folder / "histories", counts, items, timed=True)


def write_candidates(folder: Path, counts: np.ndarray, items: int = ITEMS) -> None:
    """`counts[user]` candidates for each user, in random order."""
    _write_shuffled_rows(folder / "candidates", counts, items, timed=False)


def write_log(folder: Path, events: int, items: int, labels: bool = False) -> None:
    """A year of events in order of time, from which a model can learn.

    Half of a user's events follow a long tail of popularity, and the others are among a thousand
    items of the user's own taste. With `labels`, the rows are impressions.
    """
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for first in range(0, events, _FILE_ROWS):
        rows = np.arange(first, min(first + _FILE_ROWS, events))
        users = rng.integers(events // EVENTS_PER_USER, size=len(rows))
        popular = (items * rng.random(len(rows)) ** 3).astype(np.int64)
        liked = users % (items // 1000) * 1000 + rng.integers(1000, size=len(rows))
        columns = {
            "user_id": _ids("user", users),
            "item_id": _ids("item", np.where(rng.random(len(rows)) < 0.5, popular, liked)),
            "timestamp": pa.array(_START_MS + rows * (_YEAR_MS // events), pa.timestamp("ms")),
        }
        if labels:
            columns["label"] = pa.array(rng.random(len(rows)) < 0.02 + users % 10 / 50)
        pq.write_table(pa.table(columns), folder / f"{first:012}.parquet")


def _write_shuffled_rows(folder: Path, counts: np.ndarray, items: int, timed: bool) -> None:
    rng = np.random.default_rng(int(timed))
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    order = rng.permutation(len(owners))
    first_items = rng.integers(items, size=len(counts))
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(np.array_split(order, -(-len(order) // _FILE_ROWS))):
        # A prime stride makes a user's items all differ. The job scores equal rows only once, so
        # repeats would flatter it.
        users = owners[rows]
        columns = {
            "user_id": _ids("user", users),
            "item_id": _ids("item", (first_items[users] + 7919 * rows) % items),
        }
        if timed:
            times = _START_MS + rng.integers(_YEAR_MS, size=len(rows))
            columns["timestamp"] = pa.array(times, pa.timestamp("ms"))
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=500_000)


def _write_nested_histories(folder: Path, users: int, items: int) -> None:
    rng = np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    files = users * STEPS // _FILE_ROWS + 1
    for number, owners in enumerate(np.array_split(rng.permutation(users), files)):
        events = _ids("item", rng.integers(items, size=len(owners) * STEPS))
        history = pa.ListArray.from_arrays(np.arange(len(owners) + 1) * STEPS, events)
        table = pa.table({"user_id": _ids("user", owners), "history": history})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=10_000)


def _ids(kind: str, numbers: np.ndarray) -> pa.Array:
    """Such as user-00000042."""
    digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 8, "0")
    return pc.binary_join_element_wise(kind, digits, "-")
