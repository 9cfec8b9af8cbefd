"""The counts of a scoring run. Each bucket of users has its own, and they add up to the job's."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

DROPPED = {
    "unavailable": "not available",
    "other_users": "other users",
    "inactive": "inactive users",
    "excluded": "excluded",
    "seen": "already seen",
    "not_seen": "not seen",
    "no_history": "no history",
    "duplicate": "duplicates",
    "over_cap": "over a cap",
    "below_top_k": "below top K",
}
"""The reasons to drop a row, and how a command prints each. A summary has them as `rows_NAME`."""
LATEST_EVENTS = 1000
"""How many of the latest times are kept, to find where the histories end despite wrong clocks."""
# Bins in logit space resolve click probabilities near 0 as finely as those near 0.5.
_BINS_PER_LOGIT = 128
_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


@dataclass
class Counts:
    """How many rows, users and events went which way. Each `int` field is a key of the summary."""

    rows_read: int = 0
    rows_written: int = 0
    rows_rejected: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    short_lists: int = 0
    users: int = 0
    cold_users: int = 0
    """Users none of whose rows has any history behind it."""
    named_rows: int = 0
    named_without_id: int = 0
    """The rows of the --for-users table, and those of them without a user id."""
    forms_of_known: Counter[str] = field(default_factory=Counter)
    forms_of_cold: Counter[str] = field(default_factory=Counter)
    """Under --for-users: `count_forms` of the users with a history, and of those without."""
    users_without_profile: int = 0
    users_without_stock: int = 0
    """Their value of --available-by is missing, or is in no row of --available."""
    users_without_rows: int = 0
    """Users of the histories who have no candidate."""
    unknown_item_rows: int = 0
    rows_without_counters: int = 0
    """Rows that were scored without the counters, because their cut-off is before the watermark."""
    history_rows: int = 0
    exclude_totals: Counter[str] = field(default_factory=Counter)
    exclude_matches: Counter[str] = field(default_factory=Counter)
    """The "users", "items" and "rows" of the --exclude table, and how many of them match. A user or
    an item matches if the job has it, and a row if it has both ids. Items count once per bucket."""
    events: int = 0
    """The usable events before --as-of."""
    later_events: int = 0
    """The events that are not surely before --as-of. Most are never read, or never shuffled."""
    skipped_events: int = 0
    null_list_entries: int = 0
    """Skipped events that are only the padding of a list, and so no fault."""
    unknown_item_events: int = 0
    uncounted_events: int = 0
    """For lists of short-lived items: the events after the last one that the bundle has counted."""
    missed_events: int = 0
    """Uncounted events of a newly popular item, as when `refresh` was skipped. Such an item has at
    least five more users among the uncounted events than it has counted events."""
    rejected_by_reason: Counter[str] = field(default_factory=Counter)
    score_bins: Counter[int] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    unknown_values: Counter[str] = field(default_factory=Counter)
    """By feature: how many values were looked up, and how many were missing or unknown."""
    padded_users: Counter[str] = field(default_factory=Counter)
    """Users whose history seems to be padded, by the id that pads it."""
    users_with_events: int = 0
    event_values: Counter[str] = field(default_factory=Counter)
    """The events with each value of each event feature that has few values."""
    label_of_events: str = ""
    """The event feature that is also the model's first label, if there is one."""
    latest_mix: dict[str, float] = field(default_factory=dict)
    """For some keys of `event_values`, that value's share of training's latest events."""
    unclicked: Counter[str] = field(default_factory=Counter)
    """For a model that was trained on clicks: the zeros in each column that looks like a label."""
    overlap: Counter[str] = field(default_factory=Counter)
    """The "users", "events" and "extra" events that `compare_events` found."""
    latest_events: list[float] = field(default_factory=list)
    first_event: float | None = None
    earliest_cutoff: float | None = None
    watermark: float | None = None
    """These four are in days since 1970. They are set only if the times are those of a clock."""
    has_counters: bool = False
    """Whether the model scores new items by their counters."""
    rules: list[str] = field(default_factory=list)
    """The options and tables that decide how many rows are written."""
    examples: dict[str, dict[str, str]] = field(default_factory=dict)
    """By check, its `Measure.examples`. They are users' data, so no summary has them."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Counts":
        """From the `vars` of an instance, as they come back from JSON."""
        values: dict[str, Any] = {
            name: Counter(stored[name]) if isinstance(empty, Counter) else stored[name]
            for name, empty in vars(cls()).items()
        }
        values["score_bins"] = Counter({int(key): n for key, n in stored["score_bins"].items()})
        return cls(**values)

    def __add__(self, other: "Counts") -> "Counts":
        """Numbers add up. A field that describes the whole job comes from either side."""
        merged: dict[str, Any] = {}
        for name, own in vars(self).items():
            theirs = getattr(other, name)
            merged[name] = own + theirs if type(own) in (int, Counter) else own or theirs
        merged["latest_events"] = sorted(self.latest_events + other.latest_events)[-LATEST_EVENTS:]
        merged["first_event"] = _earliest(self.first_event, other.first_event)
        merged["earliest_cutoff"] = _earliest(self.earliest_cutoff, other.earliest_cutoff)
        merged["examples"] = {
            check: other.examples.get(check, {}) | self.examples.get(check, {})
            for check in self.examples | other.examples
        }
        return Counts(**merged)

    @property
    def rows_accepted(self) -> int:
        return self.rows_read - self.rows_rejected

    def totals(self) -> dict[str, int]:
        numbers = {name: value for name, value in vars(self).items() if type(value) is int}
        return numbers | {f"rows_{name}": self.dropped[name] for name in DROPPED}

    def add_example(self, check: str, side: str, shown: str) -> None:
        self.examples.setdefault(check, {}).setdefault(side, shown)

    def add_cutoff(self, day: float | None) -> None:
        self.earliest_cutoff = _earliest(self.earliest_cutoff, day)

    def add_later(self, rows: int) -> None:
        """Count rows of the histories that --as-of ruled out before they reached a bucket."""
        self.history_rows += rows
        self.later_events += rows

    def add_rejected(self, reasons: pa.ChunkedArray) -> None:
        self.rows_read += len(reasons)
        self.rows_rejected += len(reasons)
        for reason in reasons.value_counts().to_pylist():
            self.rejected_by_reason[reason["values"]] += reason["counts"]

    def add_values(self, counts: Mapping[str, tuple[int, int]]) -> None:
        """`counts` has, for each feature, its unknown values and all of its values."""
        for name, (unknown, total) in counts.items():
            self.unknown_values[name] += unknown
            self.values[name] += total

    def add_written(self, scores: NDArray[np.float32]) -> None:
        self.rows_written += len(scores)
        clipped = scores.astype(np.float64).clip(1e-9, 1 - 1e-9)
        logits = np.log(clipped / (1 - clipped))
        bins, counts = np.unique((logits * _BINS_PER_LOGIT).round().astype(int), return_counts=True)
        self.score_bins.update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))

    def before_merging(self) -> "Counts":
        """Under --top-users, written rows are counted only after the audiences are merged."""
        return replace(self, rows_written=0, short_lists=0, score_bins=Counter())

    def score_quantiles(self) -> dict[str, float]:
        """Quantiles of the written scores, each within 0.4% of its true value."""
        if not self.score_bins:
            return {}
        bins, counts = np.array(sorted(self.score_bins.items())).T
        quantiles = np.quantile(bins, _QUANTILES, weights=counts, method="inverted_cdf")
        scores = 1 / (1 + np.exp(-quantiles / _BINS_PER_LOGIT))
        return {str(q): float(f"{score:.4g}") for q, score in zip(_QUANTILES, scores, strict=True)}

    def rates(self) -> dict[str, float]:
        return {
            "rejected": self.rows_rejected / max(self.rows_read, 1),
            "cold_users": self.cold_users / max(self.users, 1),
            "unknown_items": self.unknown_item_rows / max(self.rows_accepted, 1),
        }

    def unknown_rates(self) -> dict[str, float]:
        """For each feature that had any value to look up, and for the items of the events."""
        return {name: self.unknown_values[name] / n for name, n in self.values.items() if n}


def _earliest(*days: float | None) -> float | None:
    return min(filter(None, days), default=None)
