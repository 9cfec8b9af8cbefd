"""Only the retrieved items that can reach a list go through attention and the AUGRU.

The model's ranker first estimates every score, from all that it reads but the head's correction.
An estimate only chooses rows. Each chosen row is scored in full, as if it had been given.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dien_batch.retrieval import Pairs, Query
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._select import best_rows, list_numbers
from dien_batch.scoring.steps._weigh import weigh, without_popularity
from dien_batch.tables import Floats, Rows, best_in_groups, group_starts

_SPARE_ITEMS = 20  # beyond a list's length, so many are scored in any case
# The more a user's ratios of score to estimate vary, the more items are scored. This is the
# exponent on that spread. At 0.25, lists kept over 99% of their items for each model measured.
_CAUTION = 0.25
_TINY = 1e-30  # keeps a ratio finite where a boost is 0


def with_estimates(
    engine: Engine, cohort: Cohort, users: Rows, query: Query, pairs: Pairs, vectors: Floats | None
) -> Batch:
    """The retrieved `pairs`, with their signals and an estimated `priority` if the model has one.

    `vectors` [users, width] are those that the items were searched with.
    """
    rows, retriever = users.paired(*pairs), engine.retriever
    if not (engine.ranker and retriever and retriever.vectors) or vectors is None:
        return Batch(rows)
    signals = engine.with_signals(rows, cohort.histories, (query, pairs.rows)).signals
    assert signals is not None
    rows, affinities = replace(rows, signals=signals), retriever.vectors.affinities(vectors, *pairs)
    scores = engine.ranker.estimate(affinities, signals, rows.lengths, rows.items)
    if scores is None:
        return Batch(rows)
    if cohort.options.without_popularity:
        scores = without_popularity(engine, rows, scores)
    return weigh(engine, cohort, Batch(rows, priority=scores))


def score_shortlist(cohort: Cohort, batch: Batch, score: Callable[[Batch], Batch]) -> Batch:
    """`score` all rows, or of rows with estimates just those that may be listed.

    Each list's likeliest items come first. They show by what factor this model can raise an
    estimate for this user. Any other item that the same factor would bring into the list follows.
    """
    estimates, k = batch.priority, cohort.options.top_k
    if estimates is None or not k or len(batch) == 0:
        return score(batch)
    numbers, lists = np.unique(list_numbers(batch.rows), return_inverse=True)
    likely = best_in_groups(lists, estimates.astype(np.float32), k + _SPARE_ITEMS)
    first = score(batch.take(likely))
    assert first.priority is not None
    ratios = first.priority.clip(min=_TINY) / estimates[likely].clip(min=_TINY).astype(np.float64)
    starts = group_starts(lists[likely])
    highest, lowest = np.maximum.reduceat(ratios, starts), np.minimum.reduceat(ratios, starts)
    # The likeliest tend to be overestimated, so the others may rise by more.
    factors = highest * (highest / lowest) ** _CAUTION

    listed, to_beat = best_rows(cohort, first, Counts()), np.zeros(len(numbers))
    assert listed.priority is not None
    is_last = listed.results["rank"].to_numpy() == k
    to_beat[numbers.searchsorted(list_numbers(listed.rows)[is_last])] = listed.priority[is_last]
    may_be_listed = estimates * factors[lists] >= to_beat[lists]
    may_be_listed[likely] = False
    others = np.flatnonzero(may_be_listed)
    cohort.counts.dropped["below_top_k"] += len(batch) - len(likely) - len(others)
    return Batch.concat([first, score(batch.take(others))]) if len(others) else first
