"""What the terminal and the reports call the methods, and how they state a difference."""

from collections.abc import Mapping
from typing import Any

METHODS = {
    "model": "model",
    "against": "--against",
    "lists": "--lists",
    "active": "most active",
    "popular": "most popular",
    "trending": "trending",
    "affinity": "affinity",
    "recent": "latest seen",
    "frequent": "most frequent",
    "covisitation": "co-visitation",
    "rates": "counted rates",
}
COLORS = {
    "model": "#1f6fb2",
    "against": "#8e5bb5",
    "lists": "#6b4a2b",
    "active": "#999999",
    "popular": "#999999",
    "trending": "#222222",
    "affinity": "#17a2b8",
    "recent": "#2a9d6f",
    "frequent": "#c2455e",
    "covisitation": "#e08a1e",
    "rates": "#e08a1e",
}
VERBS = {"better": "beats", "worse": "LOSES TO", "unclear": "is not clearly apart from"}


def with_interval(gain: Mapping[str, Any], digits: int = 4) -> str:
    """A result of `difference`, as "+0.0313 (+0.0216 to +0.0411)"."""
    low, high = gain["interval"]
    return f"{gain['mean']:+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"
