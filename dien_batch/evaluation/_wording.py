"""What the terminal and the reports call the methods, and how they state a difference."""

from collections.abc import Mapping
from typing import Any

METHODS = {
    "model": "model",
    "against": "--against",
    "popular": "most popular",
    "recent": "latest seen",
    "covisitation": "co-visitation",
    "rates": "counted rates",
}
COLORS = {
    "model": "#1f6fb2",
    "against": "#8e5bb5",
    "popular": "#999999",
    "recent": "#2a9d6f",
    "covisitation": "#e08a1e",
    "rates": "#e08a1e",
}
VERBS = {"better": "beats", "worse": "LOSES TO", "unclear": "is not clearly apart from"}


def with_interval(gain: Mapping[str, Any]) -> str:
    """A result of `difference`, as "+0.0313 (+0.0216 to +0.0411)"."""
    low, high = gain["interval"]
    return f"{gain['mean']:+.4f} ({low:+.4f} to {high:+.4f})"
