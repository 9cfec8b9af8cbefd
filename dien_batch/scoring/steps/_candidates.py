"""Where candidates come from: a given table, retrieval, the user's own items, or all items.

Each source yields at least one batch. In a generated batch, all users share one store.
"""

import logging
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.options import Options
from dien_batch.retrieval import Retriever
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.rules._available import Available
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._given import read_candidates
from dien_batch.scoring.steps._output import rejected_pairs
from dien_batch.scoring.steps._rules import query_for
from dien_batch.scoring.steps._shortlist import with_estimates
from dien_batch.tables import Encoders, Indices, Rows, group_starts

Candidates = Iterator[tuple[Batch, pa.Table | None]]
"""Batches to score, each with the rows that were rejected."""
_BATCH_ROWS = 250_000
_DEPTH_UNDER_CAPS = 5  # --max-per skips many of the best items, so retrieve for a longer list
_DEEP_SHARE = 3  # --boost and --exclude bring up less likely items, so retrieve more of them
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
    return make_candidates(engine, cohort, cohort.asked())


def make_candidates(engine: Engine, cohort: Cohort, asked: Rows) -> Candidates:
    """`asked` has one row, with no item yet, for each list."""
    source = _audiences if cohort.options.top_users else partial(_lists, engine)
    return (each for users in users_by_store(cohort, asked) for each in source(cohort, users))


def users_by_store(cohort: Cohort, rows: Rows) -> list[Rows]:
    """Split rows by their users' stores. There is always at least one part."""
    stores = cohort.stores(rows.users)
    order = np.argsort(stores, kind="stable")
    return [rows[part] for part in np.split(order, group_starts(stores[order])[1:])]


def retrieves(retriever: Retriever | None, options: Options, items: int) -> bool:
    """Whether a job without given candidates retrieves some of the `items`, or scores them all.

    Retrieval needs interest vectors, since counts alone miss most of the model's best items.
    """
    if retriever is None or retriever.vectors is None or not options.top_k:
        return False
    return not (options.exhaustive or options.only_seen) and retriever.is_worthwhile(
        options.top_k, items
    )


def check_catalog(
    encoders: Encoders, retriever: Retriever | None, options: Options, available: Available | None
) -> None:
    """Before a job without candidates, report anything that would make its lists poor."""
    if available:
        available.check_against(encoders.items)
    if retriever is None and options.top_k:
        _log.warning(
            "This model is from an earlier release or from RecBole, so every item is scored for "
            "every user, and popularity is left out. Retraining with `dien-batch train` gives "
            "better lists, much faster."
        )


def in_groups(users: Rows, candidates_each: int) -> Iterator[Rows]:
    """Split users into groups whose candidates fill one batch. There is always at least one."""
    step = max(_BATCH_ROWS // max(candidates_each, 1), 1)
    for start in range(0, max(len(users), 1), step):
        yield users[np.arange(start, min(start + step, len(users)))]


def _lists(engine: Engine, cohort: Cohort, users: Rows) -> Candidates:
    options, eligible = cohort.options, cohort.stock(users.users).eligible
    if retrieves(engine.retriever, options, int(np.count_nonzero(eligible))):
        return ((batch, None) for batch in _retrieved(engine, cohort, users))
    parts = _own(cohort, users) if options.only_seen else _all(users, np.flatnonzero(eligible))
    return ((Batch(rows), None) for rows in parts)


def _retrieved(engine: Engine, cohort: Cohort, everybody: Rows) -> Iterator[Batch]:
    """A few hundred likely items for each user. Exclusions come first, so that lists are full."""
    retriever, options = engine.retriever, cohort.options
    assert retriever
    assert options.top_k
    depth = options.top_k * (_DEPTH_UNDER_CAPS if options.max_per else 1)
    share = _DEEP_SHARE if options.boost or cohort.exclusions else 1
    for users in in_groups(everybody, share * retriever.candidates_each(depth)):
        vectors = engine.user_vectors(users, cohort.histories, not options.without_popularity)
        query = query_for(cohort, users)
        pairs = retriever.retrieve(query, depth, vectors, share)
        yield with_estimates(engine, cohort, users, query, pairs, vectors)


def _own(cohort: Cohort, everybody: Rows) -> Iterator[Rows]:
    """All of each user's own items that are in stock."""
    histories = cohort.histories
    for users in in_groups(everybody, len(histories.events) // histories.users.size):
        query = replace(query_for(cohort, users), rules=())  # the next step counts what they drop
        own = query.own_items()
        yield users.paired(*own.where(query.allows(*own)))


def _audiences(cohort: Cohort, users: Rows) -> Candidates:
    """Every pair of a user and an available item. Unknown items cannot rank users: reject them."""
    if cohort.available is None:
        raise DienError("--top-users needs --candidates, or the items as --available.")
    items = cohort.encode_items(cohort.available.items.ids)
    items = items[cohort.offers(users.users[:1], items) != 0] if len(users) else items
    for rows in _all(users, items):
        is_unknown = rows.items >= cohort.encoders.items.size
        if is_unknown.any():
            yield Batch(rows[~is_unknown]), rejected_pairs(cohort, rows[is_unknown], "unknown item")
        else:
            yield Batch(rows), None


def _all(everybody: Rows, items: Indices) -> Iterator[Rows]:
    """Each of the items for every user."""
    for users in in_groups(everybody, len(items)):
        yield users.paired(np.arange(len(users)).repeat(len(items)), np.tile(items, len(users)))
