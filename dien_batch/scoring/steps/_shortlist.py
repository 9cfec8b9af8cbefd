"""Scoring retrieved items. Only those that can reach a list go through attention and the AUGRU.

The model's ranker first estimates every score from the signals and the interest vector alone. The
estimate only chooses the shortlist. Each row on it is scored in full, as if it had been given.
"""

from dataclasses import replace

import numpy as np

from dien_batch.retrieval import ItemCaps, Pairs, Query
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._rules import query_for
from dien_batch.scoring.steps._score import score, weigh, without_popularity
from dien_batch.scoring.steps._select import best_rows, list_numbers
from dien_batch.tables import Floats, Rows, best_in_groups, group_starts

# So many more items than a list's length are always scored. With 30, lists kept 98% to 100% of the
# items that scoring every retrieved item gives, for each model measured.
_SPARE_ITEMS = 30
_TINY = 1e-30  # keeps a ratio finite where a boost is 0


def with_estimates(
    engine: Engine, cohort: Cohort, users: Rows, query: Query, pairs: Pairs, vectors: Floats | None
) -> Batch:
    """The retrieved `pairs`, with their signals and an estimated `priority` if the model has one.

    Args:
        vectors: [users, width], the interest vectors that the items were searched with.
    """
    rows, retriever = users.paired(*pairs), engine.retriever
    if not (engine.ranker and retriever and retriever.vectors) or vectors is None:
        return Batch(rows, is_retrieved=True)
    rows = engine.with_signals(rows, cohort.histories, (query, pairs.rows))
    assert rows.signals is not None
    batch, affinities = (
        Batch(rows, is_retrieved=True),
        retriever.vectors.affinities(vectors, *pairs),
    )
    scores = engine.ranker.estimate(affinities, rows.signals, rows.lengths, rows.items)
    if scores is None:
        return batch
    if cohort.options.without_popularity:
        scores = without_popularity(engine, rows, scores)
    return replace(batch, priority=weigh(engine, cohort, batch, scores))


def score_shortlist(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Score the rows that may be listed, or all rows if they have no estimates.

    The items with the highest estimates are scored first. They show by what factor the full model
    can exceed an estimate for this user. Then any other item is scored whose estimate, times that
    factor, would enter the list.
    """
    estimates, k = batch.priority, cohort.options.top_k
    if estimates is None or not k or len(batch) == 0:
        return score(engine, cohort, batch)
    numbers, lists = np.unique(list_numbers(batch.rows), return_inverse=True)
    likely = best_in_groups(lists, estimates.astype(np.float32), k + _SPARE_ITEMS)
    first = score(engine, cohort, batch.take(likely))
    assert first.priority is not None
    ratios = first.priority.clip(min=_TINY) / estimates[likely].clip(min=_TINY).astype(np.float64)
    factors = np.maximum.reduceat(ratios, group_starts(lists[likely]))

    listed, to_beat = best_rows(cohort, first, Counts()), np.zeros(len(numbers))
    assert listed.priority is not None
    is_last = listed.results["rank"].to_numpy() == k
    to_beat[numbers.searchsorted(list_numbers(listed.rows)[is_last])] = listed.priority[is_last]
    may_be_listed = estimates * factors[lists] >= to_beat[lists]
    may_be_listed[likely] = False
    others = np.flatnonzero(may_be_listed)
    cohort.counts.dropped["below_top_k"] += len(batch) - len(likely) - len(others)
    return (
        Batch.concat([first, score(engine, cohort, batch.take(others))]) if len(others) else first
    )


def fill_capped_lists(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Where --max-per would leave a list short, add and score popular items that it can take."""
    options = cohort.options
    if not options.max_per or len(batch) == 0:
        return batch
    assert engine.retriever
    assert options.top_k
    numbers, firsts = np.unique(list_numbers(batch.rows), return_index=True)
    users = batch.rows[firsts]
    query, stock = query_for(cohort, users), cohort.stock(users.users)
    caps = ItemCaps.of(stock.caps, options.top_k, engine.retriever.popular(query).order, query)
    while True:
        listed = best_rows(cohort, batch, Counts()).rows
        lists = Pairs(numbers.searchsorted(list_numbers(listed)), listed.items)
        more = Batch(users.paired(*caps.additions(query, lists)))
        if len(more) == 0:
            return batch
        cohort.counts.rows_read += len(more)
        batch = Batch.concat([batch, score(engine, cohort, more)])
