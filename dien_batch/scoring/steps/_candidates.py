"""Where candidates come from: given, retrieved or all. Each source gives one batch or more."""

import logging
import shlex
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.options import Options
from dien_batch.retrieval import Retriever
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._available import Available
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._given import read_candidates
from dien_batch.scoring.steps._output import rejected_pairs
from dien_batch.scoring.steps._rules import query_for
from dien_batch.tables import UNKNOWN, Encoders, Indices, Rows

Candidates = Iterator[tuple[Batch, pa.Table | None]]
"""Batches to score, each with the rows that were rejected."""
_BATCH_ROWS = 250_000
_DEPTH_UNDER_CAPS = 5  # caps pass over many of the best items, so retrieve as for a longer list
_log = logging.getLogger(__name__)


def choose_candidates(
    engine: Engine, cohort: Cohort, given: Iterable[pa.Table] | None
) -> Candidates:
    if given is not None:
        return (read_candidates(cohort, table) for table in given)
    options = cohort.options
    if not (options.top_k or options.top_users):
        raise DienError("Give candidates, or --top-k to rank the whole catalog.")
    for name in (field.spec.name for field in cohort.encoders.context):
        if name not in cohort.shared_context:
            raise DienError(
                f"The model uses the context feature {name!r}. Give all rows one value with "
                f"--context {shlex.quote(f'{name}=VALUE')}, or give --candidates with that column."
            )
    if options.group_by:
        raise DienError("--group-by names a column of the candidates. Give --candidates.")
    if options.top_users:
        return _audiences(cohort)
    items = np.flatnonzero(cohort.eligible)
    if retrieves(engine.retriever, options, len(items)):
        return ((Batch(rows), None) for rows in _retrieved(engine, cohort))
    return ((Batch(rows), None) for rows in _all(cohort, items))


def retrieves(retriever: Retriever | None, options: Options, items: int) -> bool:
    """Whether a job without given candidates gathers some of the `items`, or else scores all.

    Only an interest vector finds what a model itself likes best. Counts alone miss most of it.
    """
    if retriever is None or retriever.vectors is None or options.exhaustive or not options.top_k:
        return False
    return retriever.is_worthwhile(options.top_k, items)


def check_catalog(
    encoders: Encoders, retriever: Retriever | None, options: Options, available: Available | None
) -> None:
    """Once for a job without candidates: say what will keep its lists from being good."""
    if available:
        available.check_against(encoders.items)
    if retriever is None and options.top_k:
        _log.warning(
            "This model is from an earlier release or from RecBole, so every item is scored for "
            "every user, and popularity is left out. Retraining with `dien-batch train` gives "
            "better lists, much faster."
        )


def _retrieved(engine: Engine, cohort: Cohort) -> Iterator[Rows]:
    """A few hundred likely items for each user. Exclusions come first, so that lists are full."""
    retriever, options = engine.retriever, cohort.options
    assert retriever
    assert options.top_k
    depth = options.top_k * (_DEPTH_UNDER_CAPS if options.max_per else 1)
    for users in _users_in_groups(cohort, retriever.candidates_each(depth)):
        vectors = engine.user_vectors(users, cohort.histories, not options.without_popularity)
        yield users.paired(*retriever.retrieve(query_for(cohort, users), depth, vectors))


def _audiences(cohort: Cohort) -> Candidates:
    """Every pair of a user and an available item. An unknown item would suit all users alike."""
    if cohort.available is None:
        raise DienError("--top-users needs --candidates, or the items as --available.")
    for rows in _all(cohort, cohort.encode_items(cohort.available.items.ids)):
        is_unknown = rows.items >= cohort.encoders.items.size
        if is_unknown.any():
            yield Batch(rows[~is_unknown]), rejected_pairs(cohort, rows[is_unknown], "unknown item")
        else:
            yield Batch(rows), None


def _all(cohort: Cohort, items: Indices) -> Iterator[Rows]:
    """Each of the items for every user, a few users at a time."""
    for users in _users_in_groups(cohort, len(items)):
        yield users.paired(np.arange(len(users)).repeat(len(items)), np.tile(items, len(users)))


def _users_in_groups(cohort: Cohort, candidates_each: int) -> Iterator[Rows]:
    """One row, with no item yet, for each user of the histories."""
    users = cohort.everybody()
    rows = cohort.rows(users, np.full(len(users), UNKNOWN), pa.table({}), None)
    step = max(_BATCH_ROWS // max(candidates_each, 1), 1)
    for start in range(0, max(len(users), 1), step):
        yield rows[np.arange(start, min(start + step, len(users)))]
