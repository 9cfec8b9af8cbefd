"""A cohort's way from histories to a table, as one line of steps over encoded batches:

histories -> candidates -> filter -> score -> select -> explain -> table
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from dien_batch.retrieval import Cap, ItemCaps, Pairs
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._candidates import choose_candidates, retrieves
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._explain import explain
from dien_batch.scoring.steps._output import rejected_pairs, to_table
from dien_batch.scoring.steps._select import count_lists, count_short, list_keys, select

Outcome = Literal["scored", "rejected"]


def score_cohort(
    engine: Engine, cohort: Cohort, given: Iterable[pa.Table] | None
) -> Iterator[tuple[Outcome, pa.Table]]:
    """Score one or more tables of candidates, or else make the candidates, a batch at a time.

    Both outcomes appear at least once, if only as empty tables. Then `cohort.counts` is whole.
    """
    options, counts = cohort.options, cohort.counts
    k, held, asked = options.top_k or options.top_users, list[Batch](), []
    for batch, rejected in choose_candidates(engine, cohort, given):
        cohort.count_read(batch.rows, rejected)
        if rejected is not None:
            yield "rejected", rejected
        if options.top_k and given is not None:
            asked.append(list_keys(cohort, batch))
        batch = exclude_seen(cohort, keep_available(cohort, batch))
        batch = fill_up(engine, cohort, score(engine, cohort, batch))

        if k is None:
            yield "scored", to_table(cohort, explain(engine, cohort, batch))
        elif options.top_users:
            held = [select(cohort, Batch.concat([*held, select(cohort, batch, counts)]), counts)]
        elif options.max_per and given is not None:
            held.append(batch)  # what a cap passes over depends on all rows of the list
        else:  # a list's best are among the best of each batch
            held.append(select(cohort, batch, counts))

    if k:
        batch, lists = select(cohort, Batch.concat(held), counts), None
        if options.top_k:
            lists = count_lists(pa.concat_tables(asked)) if asked else len(cohort.everybody())
        counts.short_lists = count_short(batch.results["rank"].to_numpy(), k, lists)
        yield "scored", to_table(cohort, explain(engine, cohort, batch))
    if given is None:
        yield "rejected", rejected_pairs(cohort, batch.rows[np.arange(0)], "")
    cohort.count_users()


def keep_available(cohort: Cohort, batch: Batch) -> Batch:
    """Drop the given items that are not available. The job makes no such candidates."""
    if cohort.available is None or batch.given is None:
        return batch
    kept = np.flatnonzero(cohort.places_in_available(batch.rows.items))
    cohort.counts.rows_unavailable += len(batch) - len(kept)
    return batch.take(kept)


def exclude_seen(cohort: Cohort, batch: Batch) -> Batch:
    """Drop the items that are in the user's history, if the options say so."""
    if not cohort.options.exclude_seen:
        return batch
    rows = batch.rows
    seen = cohort.histories.has_seen(rows.users, rows.items, rows.ends)
    cohort.counts.rows_seen += int(seen.sum())
    return batch.take(np.flatnonzero(~seen))


def score(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Add each row's "score". Only a next-item model has a popularity to leave out."""
    lift = cohort.options.without_popularity and "lift" in engine.encoders.outputs
    scores = engine.values("lift" if lift else "scores", batch.rows, cohort.histories)
    return batch.with_result("score", pa.array(scores))


def fill_up(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Where caps would leave a list of retrieved items short, score more that it can take."""
    options, retriever, available = cohort.options, engine.retriever, cohort.available
    if batch.given is not None or not options.max_per or len(batch) == 0:
        return batch
    if not retrieves(retriever, options, int(cohort.eligible.sum())):
        return batch
    listed = select(cohort, batch, Counts())
    assert retriever
    assert available
    assert options.top_k

    users = batch.rows[np.unique(batch.rows.users, return_index=True)[1]]
    query = cohort.query(users)
    places = cohort.places_in_available(np.arange(len(cohort.eligible)))
    caps = [Cap(available.values[name][places], n) for name, n in options.max_per.items()]
    rules = ItemCaps.of(caps, options.top_k, retriever.statistics.by_popularity, query)
    while True:
        lists = Pairs(np.searchsorted(users.users, listed.rows.users), listed.rows.items)
        more = Batch(users.paired(*rules.additions(query, lists)))
        if len(more) == 0:
            return batch
        cohort.counts.rows_read += len(more)
        batch = Batch.concat([batch, score(engine, cohort, more)])
        listed = select(cohort, batch, Counts())
