"""Item statistics, and the sources of candidates that read them. Those are also the baselines.

Start with `_retriever.py`, which gathers candidates from the `_sources.py` for a `Query`.
"""

from dien_batch.retrieval._caps import Cap, ItemCaps, full_lists, walk_lists
from dien_batch.retrieval._cooccurrence import COOCCURRENCE, cooccurrence_reach
from dien_batch.retrieval._covisitation import COVISITATION, TRANSITIONS
from dien_batch.retrieval._metrics import judge_lists, list_metrics
from dien_batch.retrieval._pairs import Pairs
from dien_batch.retrieval._query import Drops, HistoryWeights, Query, cached
from dien_batch.retrieval._retriever import Retriever
from dien_batch.retrieval._sources import Covisited, Favorites, Frequent, Latest, Popular, Valued
from dien_batch.retrieval._statistics import ItemStatistics
from dien_batch.retrieval._together import count_together
from dien_batch.retrieval._vectors import ItemVectors
