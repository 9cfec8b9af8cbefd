"""Sources of candidates, which are also the baselines, and what is counted about items."""

from dien_batch.retrieval._caps import Cap, ItemCaps, walk_lists
from dien_batch.retrieval._cooccurrence import cooccurrence_reach
from dien_batch.retrieval._covisitation import (
    COOCCURRENCE,
    COVISITATION,
    TASTE,
    TRANSITIONS,
    Weighting,
    related_items,
    weighted_history,
)
from dien_batch.retrieval._metrics import judge_lists, list_metrics
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Drops, Query
from dien_batch.retrieval._retriever import Retriever, full_lists
from dien_batch.retrieval._sources import (
    Covisited,
    Favorites,
    Frequent,
    Latest,
    Popular,
    Valued,
    favorite_values,
)
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._together import count_together
from dien_batch.retrieval._vectors import ItemVectors
