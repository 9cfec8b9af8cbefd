"""Sources of candidates, which are also the baselines, and what is counted about items."""

from dien_batch.retrieval._caps import Cap, ItemCaps, walk_lists
from dien_batch.retrieval._counters import CountedLog, Counters, Counting, Reading
from dien_batch.retrieval._covisitation import (
    COVISITATION,
    TASTE,
    TRANSITIONS,
    Weighting,
    related_items,
    weighted_history,
)
from dien_batch.retrieval._metrics import judge_lists, list_metrics
from dien_batch.retrieval._outliers import OutlierLimits, describe_outliers
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Drops, Query
from dien_batch.retrieval._retriever import Baselines, Retriever, full_lists
from dien_batch.retrieval._sources import Latest, Popular
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._timeline import Timeline
from dien_batch.retrieval._together import count_together
from dien_batch.retrieval._vectors import ItemVectors

__all__ = [
    "COVISITATION",
    "TASTE",
    "TRANSITIONS",
    "Baselines",
    "Cap",
    "CountedLog",
    "Counters",
    "Counting",
    "Drops",
    "ItemCaps",
    "ItemStatistics",
    "ItemVectors",
    "Latest",
    "OutlierLimits",
    "Pairs",
    "Popular",
    "Query",
    "Reading",
    "Retriever",
    "Timeline",
    "Weighting",
    "count_together",
    "describe_outliers",
    "full_lists",
    "judge_lists",
    "list_metrics",
    "related_items",
    "walk_lists",
    "weighted_history",
]
