"""A cohort's way from histories to a table, as one line of steps over encoded batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.options import VectorOptions
from dien_batch.retrieval import ItemCaps, Pairs
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._candidates import (
    choose_candidates,
    in_groups,
    make_candidates,
    retrieves,
)
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._explain import explain
from dien_batch.scoring.steps._nested import as_asked
from dien_batch.scoring.steps._output import rejected_pairs, score_keys, to_table
from dien_batch.scoring.steps._rules import apply_rules, query_for
from dien_batch.scoring.steps._select import PRIORITY, best_rows, list_numbers, select
from dien_batch.scoring.steps._shortlist import score_shortlist
from dien_batch.scoring.steps._tally import Tally
from dien_batch.scoring.steps._vectors import user_vectors
from dien_batch.scoring.steps._weigh import weigh, without_popularity
from dien_batch.signals import is_before_watermark, tells_unknown_items_apart
from dien_batch.tables import NO_AS_OF, Rows

Outcome = Literal["scored", "rejected"]
_ROWS_OF_A_VECTOR = 5  # about as much memory


def score_cohort(
    engine: Engine, cohort: Cohort, given: Iterable[pa.Table] | None, awaits_merge: bool = False
) -> Iterator[tuple[Outcome, pa.Table]]:
    """Score one or more tables of candidates, or else make the candidates, a batch at a time.

        histories -> candidates -> filter -> signals -> score -> weigh -> select -> explain -> table

    The cohort holds the histories. The engine works out the signals as it scores, so that only
    distinct rows that pass the rules pay for them.

    Both outcomes appear at least once, if only as empty tables. Then `cohort.counts` is whole.

    Args:
        awaits_merge: give scored rows the last column that `merge_audiences` ranks them by.
    """
    if engine.counters and tells_unknown_items_apart(engine.encoders):
        cohort.counted_items = engine.counters.items
    tally = Tally(cohort, engine.counters, is_given=given is not None)
    if isinstance(cohort.options, VectorOptions):
        for users in in_groups(cohort.asked(), _ROWS_OF_A_VECTOR):
            yield "scored", user_vectors(engine, cohort, tally.read(Batch(users), None))
            cohort.counts.rows_written += len(users)
        yield "rejected", rejected_pairs(cohort, users[np.arange(0)], "")
        tally.finish()
        return
    batches = (tally.read(*each) for each in choose_candidates(engine, cohort, given))
    for batch in _rank(engine, cohort, (_unless_backfill(engine, each) for each in batches)):
        table = to_table(cohort, explain(engine, cohort, batch))
        if awaits_merge:
            yield "scored", table.append_column(PRIORITY, [batch.priority])
        else:
            yield "scored", as_asked(table, cohort.columns, cohort.options)
        yield "rejected", tally.write(batch)
    tally.finish()


def make_lists(engine: Engine, cohort: Cohort, asked: Rows) -> Batch:
    """For a backtest: the job's lists for these rows, each with its own history and as-of time."""
    (lists,) = _rank(engine, cohort, (each for each, _ in make_candidates(engine, cohort, asked)))
    return lists


def _rank(engine: Engine, cohort: Cohort, batches: Iterable[Batch]) -> Iterator[Batch]:
    def prioritize(batch: Batch) -> Batch:
        return weigh(engine, cohort, score(engine, cohort, batch))

    # Rows with an estimate were retrieved, which is done under the rules.
    batches = (apply_rules(cohort, x) if x.priority is None else x for x in batches)
    batches = (score_shortlist(cohort, batch, prioritize) for batch in batches)
    return select(cohort, (fill_up(engine, cohort, batch) for batch in batches))


def _unless_backfill(engine: Engine, batch: Batch) -> Batch:
    """A click model can go without its counters for such rows. A list is mostly made of them."""
    encoders, moments = engine.encoders, batch.rows.as_of
    until = engine.retriever and engine.retriever.refreshed_until
    if until and encoders.spec.task == "next_item" and encoders.spec.timing and moments is not None:
        earliest = moments[moments != NO_AS_OF].min(initial=np.inf)
        if earliest <= until:
            show = encoders.spec.timing.show
            raise DienError(
                f"The bundle was refreshed with events up to {show(until)}, so its "
                f"counts hold what happened after the cut-off {show(earliest)}. "
                "Refresh the exported bundle with --as-of set to that cut-off, and score with that."
            )
    return batch


def score(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Add each row's "score", and one more for each further label of the model."""
    encoders, rows = engine.encoders, batch.rows
    if engine.retriever:
        too_early = is_before_watermark(rows, engine.retriever.statistics, encoders)
        cohort.counts.rows_without_counters += int(too_early.sum())
    if "probabilities" in encoders.outputs:
        keys = score_keys(encoders)
        values = engine.values("probabilities", rows, cohort.histories).reshape(-1, len(keys))
        results = dict(zip(keys, map(pa.array, values.T), strict=True))
        return replace(batch, results=results, priority=values[:, 0])

    scores = priority = engine.values("scores", rows, cohort.histories)
    if cohort.options.without_popularity and encoders.spec.task == "next_item":
        lifts = without_popularity(engine, rows, scores)
        # In float32, many a rare item's lift is 1. An audience's users all share one popularity.
        scores, priority = lifts.astype(np.float32), scores if cohort.options.top_users else lifts
    batch = replace(batch, rows=replace(rows, signals=None), priority=priority)
    return batch.with_result("score", pa.array(scores))


def fill_up(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    """Where caps would leave a list of retrieved items short, score more that it can take."""
    options, retriever = cohort.options, engine.retriever
    if batch.given is not None or not options.max_per or len(batch) == 0:
        return batch
    stock = cohort.stock(batch.rows.users)
    if not retrieves(retriever, options, int(stock.eligible.sum())):
        return batch
    listed = best_rows(cohort, batch, Counts())
    assert retriever
    assert options.top_k

    numbers, firsts = np.unique(list_numbers(batch.rows), return_index=True)
    users = batch.rows[firsts]
    query = query_for(cohort, users)
    rules = ItemCaps.of(stock.caps, options.top_k, retriever.popular(query).order, query)
    while True:
        lists = Pairs(numbers.searchsorted(list_numbers(listed.rows)), listed.rows.items)
        more = Batch(users.paired(*rules.additions(query, lists)))
        if len(more) == 0:
            return batch
        cohort.counts.rows_read += len(more)
        batch = Batch.concat([batch, weigh(engine, cohort, score(engine, cohort, more))])
        listed = best_rows(cohort, batch, Counts())
