"""Accounting for every row. Counts of different users add up."""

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
"""Why a row may be dropped, and what a command calls that. A summary has each as `rows_NAME`."""
LATEST_EVENTS = 1000
"""So many times are kept, to tell where the histories end even if some clocks are wrong."""
# Bins in logit space resolve click probabilities near 0 as finely as those near 0.5.
_BINS_PER_LOGIT = 128
_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


@dataclass
class Counts:
    """How many rows, users and events went which way."""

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
    """With `named_rows`, of the table given as --for-users."""
    forms_of_known: Counter[str] = field(default_factory=Counter)
    forms_of_cold: Counter[str] = field(default_factory=Counter)
    """Under --for-users, how the ids of the histories' users and of the cold ones are spelled."""
    users_without_profile: int = 0
    users_without_stock: int = 0
    """Their value of --available-by is missing, or is in no row of --available."""
    users_without_rows: int = 0
    """Of the histories: no candidate is theirs."""
    unknown_item_rows: int = 0
    rows_without_counters: int = 0
    """Scored without them, since they were counted past the row's cut-off."""
    history_rows: int = 0
    exclude_totals: Counter[str] = field(default_factory=Counter)
    exclude_matches: Counter[str] = field(default_factory=Counter)
    """Of that table's "users" and "items", how many the job has; of its "rows", how many have both
    ids. Items count once in each cohort."""
    events: int = 0
    """Those that are usable, and before --as-of."""
    later_events: int = 0
    """Those that are not surely before --as-of. Most were never read, or never shuffled."""
    skipped_events: int = 0
    null_list_entries: int = 0
    """Among the skipped events. They are padding, and no fault."""
    unknown_item_events: int = 0
    uncounted_events: int = 0
    """For lists of short-lived items: the events after the last that the bundle has counted."""
    missed_events: int = 0
    """Those of them whose item is newly popular: it has several more users among these events
    than the bundle has counted events of it."""
    rejected_by_reason: Counter[str] = field(default_factory=Counter)
    score_bins: Counter[int] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    unknown_values: Counter[str] = field(default_factory=Counter)
    """With `values`, by field: how many were looked up, and how many were missing or not known."""
    padded_users: Counter[str] = field(default_factory=Counter)
    """By the id that fills most of their history."""
    users_with_events: int = 0
    event_values: Counter[str] = field(default_factory=Counter)
    label_of_events: str = ""
    """The one of their features that is the model's first label, if any is."""
    latest_mix: dict[str, float] = field(default_factory=dict)
    """By the keys of `event_values`, the shares among training's latest events that are known."""
    unclicked: Counter[str] = field(default_factory=Counter)
    """For a model of a log of clicks, the zeros in each column of labels."""
    overlap: Counter[str] = field(default_factory=Counter)
    """The "users", "events" and "extra" events that `compare_events` found."""
    latest_events: list[float] = field(default_factory=list)
    first_event: float | None = None
    earliest_cutoff: float | None = None
    watermark: float | None = None
    """These four are in days since 1970, if times are readings of a clock."""
    has_counters: bool = False
    """Whether the model scores new items by their counters."""
    rules: list[str] = field(default_factory=list)
    """The options and tables that decide how many rows are written."""
    examples: dict[str, dict[str, str]] = field(default_factory=dict)
    """For a check's message, from each side. They are users' data, so no summary has them."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Counts":
        """From `vars` of one, after its way through JSON."""
        values: dict[str, Any] = {
            name: Counter(stored[name]) if isinstance(empty, Counter) else stored[name]
            for name, empty in vars(cls()).items()
        }
        values["score_bins"] = Counter({int(key): n for key, n in stored["score_bins"].items()})
        return cls(**values)

    def __add__(self, other: "Counts") -> "Counts":
        both = self, other
        sums: dict[str, Any] = {
            name: value + getattr(other, name)
            for name, value in vars(self).items()
            if type(value) in (int, Counter)
        }
        return Counts(
            **sums,
            latest_events=sorted(self.latest_events + other.latest_events)[-LATEST_EVENTS:],
            first_event=min(filter(None, (x.first_event for x in both)), default=None),
            watermark=self.watermark or other.watermark,
            earliest_cutoff=min(filter(None, (x.earliest_cutoff for x in both)), default=None),
            has_counters=self.has_counters or other.has_counters,
            label_of_events=self.label_of_events or other.label_of_events,
            latest_mix=self.latest_mix or other.latest_mix,
            rules=self.rules or other.rules,
            examples={
                check: other.examples.get(check, {}) | self.examples.get(check, {})
                for check in self.examples | other.examples
            },
        )

    def totals(self) -> dict[str, int]:
        numbers = {name: value for name, value in vars(self).items() if type(value) is int}
        return numbers | {f"rows_{name}": self.dropped[name] for name in DROPPED}

    def add_example(self, check: str, side: str, shown: str) -> None:
        self.examples.setdefault(check, {}).setdefault(side, shown)

    def add_cutoff(self, day: float | None) -> None:
        self.earliest_cutoff = min(filter(None, [self.earliest_cutoff, day]), default=None)

    def add_later(self, rows: int) -> None:
        """Of the histories: those that --as-of ruled out before they reached a cohort."""
        self.history_rows += rows
        self.later_events += rows

    def add_rejected(self, reasons: pa.ChunkedArray) -> None:
        self.rows_read += len(reasons)
        self.rows_rejected += len(reasons)
        for reason in reasons.value_counts().to_pylist():
            self.rejected_by_reason[reason["values"]] += reason["counts"]

    def add_values(self, counts: Mapping[str, tuple[int, int]]) -> None:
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
        """For a bucket's share of the audiences. What is written is counted when they meet."""
        return replace(self, rows_written=0, short_lists=0, score_bins=Counter())

    def score_quantiles(self) -> dict[str, float]:
        """Of the written scores, each within 0.4% of its value."""
        if not self.score_bins:
            return {}
        bins, counts = np.array(sorted(self.score_bins.items())).T
        logits = (
            np.quantile(bins, _QUANTILES, weights=counts, method="inverted_cdf") / _BINS_PER_LOGIT
        )
        scores = 1 / (1 + np.exp(-logits))
        return {str(q): float(f"{score:.4g}") for q, score in zip(_QUANTILES, scores, strict=True)}

    def rates(self) -> dict[str, float]:
        return {
            "rejected": self.rows_rejected / max(self.rows_read, 1),
            "cold_users": self.cold_users / max(self.users, 1),
            "unknown_items": self.unknown_item_rows / max(self.rows_read - self.rows_rejected, 1),
        }

    def unknown_rates(self) -> dict[str, float]:
        """Of each field that had any value to look up, and of the events' items."""
        return {name: self.unknown_values[name] / n for name, n in self.values.items() if n}
