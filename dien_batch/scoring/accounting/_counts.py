"""Accounting for every row. Counts of different users add up."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dien_batch.tables import HISTORY

# Bins in logit space resolve click probabilities near 0 as finely as those near 0.5.
_BINS_PER_LOGIT = 128
_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


@dataclass
class Counts:
    """How many rows, users and events went which way."""

    rows_read: int = 0
    rows_written: int = 0
    rows_rejected: int = 0
    rows_seen: int = 0
    """Dropped by --exclude-seen."""
    rows_unavailable: int = 0
    rows_over_cap: int = 0
    """Passed over for --max-per, on the way down a list."""
    rows_below_top_k: int = 0
    """Or below an item's --top-users."""
    short_lists: int = 0
    users: int = 0
    cold_users: int = 0
    """Users none of whose rows has any history behind it."""
    users_without_profile: int = 0
    unknown_item_rows: int = 0
    history_rows: int = 0
    events: int = 0
    skipped_events: int = 0
    unknown_item_events: int = 0
    rejected_by_reason: Counter[str] = field(default_factory=Counter)
    score_bins: Counter[int] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    unknown_values: Counter[str] = field(default_factory=Counter)
    """With `values`, by field: how many were looked up, and how many were missing or not known."""
    padded_users: Counter[str] = field(default_factory=Counter)
    """By the id that fills most of their history."""
    users_with_events: int = 0

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Counts":
        """From `vars` of one, after its way through JSON."""
        values: dict[str, Any] = {
            k: Counter(v) if isinstance(v, dict) else v for k, v in stored.items()
        }
        values["score_bins"] = Counter({int(key): n for key, n in stored["score_bins"].items()})
        return cls(**values)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def totals(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}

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
        rates = {
            name: self.unknown_values[name] / total for name, total in self.values.items() if total
        }
        return rates | ({HISTORY: self.unknown_item_events / self.events} if self.events else {})
