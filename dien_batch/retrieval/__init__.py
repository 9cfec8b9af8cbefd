"""Sources of candidates, which are also the baselines, and the signals counted from a log."""

from dien_batch.retrieval._caps import Cap, ItemCaps, walk_lists
from dien_batch.retrieval._outliers import counted_events, describe_outliers
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Query
from dien_batch.retrieval._retriever import Retriever, baseline_lists
from dien_batch.retrieval._signals import covisitation_by_event, with_signals
from dien_batch.retrieval._sources import Latest, Popular
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._vectors import ItemVectors

__all__ = [
    "Cap",
    "ItemCaps",
    "ItemStatistics",
    "ItemVectors",
    "Latest",
    "Pairs",
    "Popular",
    "Query",
    "Retriever",
    "baseline_lists",
    "counted_events",
    "covisitation_by_event",
    "describe_outliers",
    "walk_lists",
    "with_signals",
]
