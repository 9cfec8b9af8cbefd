"""The scoring steps in order, from a cohort's histories to its output tables."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from dien_batch.options import VectorOptions
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._candidates import choose_candidates, in_groups, make_candidates
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._explain import explain
from dien_batch.scoring.steps._nested import nest_if_asked
from dien_batch.scoring.steps._output import rejected_pairs, to_table
from dien_batch.scoring.steps._rules import apply_rules
from dien_batch.scoring.steps._score import refuse_backfill, score
from dien_batch.scoring.steps._select import PRIORITY, select
from dien_batch.scoring.steps._shortlist import fill_capped_lists, score_shortlist
from dien_batch.scoring.steps._tally import Tally
from dien_batch.scoring.steps._vectors import user_vectors
from dien_batch.signals import tells_unknown_items_apart
from dien_batch.tables import Rows

Outcome = Literal["scored", "rejected"]
_ROWS_PER_VECTOR = 5  # a user's vector takes about as much memory as this many candidates


def score_cohort(
    engine: Engine, cohort: Cohort, given: Iterable[pa.Table] | None, awaits_merge: bool = False
) -> Iterator[tuple[Outcome, pa.Table]]:
    """Score the `given` tables of candidates, or else generate candidates, a batch at a time.

        choose_candidates -> apply_rules -> score -> select -> explain -> to_table

    `_score_batch` does the second and third step. `score` computes the signals, runs the model and
    weighs the scores. This is a generator, so nothing is scored until its tables are read.

    Each outcome is yielded at least once, if only as an empty table. `cohort.counts` is final once
    the iterator is exhausted.

    Args:
        awaits_merge: add a last column to the scored rows, which `merge_audiences` ranks them by.
    """
    if engine.counters and tells_unknown_items_apart(engine.encoders):
        cohort.counted_items = engine.counters.items
    tally = Tally(cohort, engine.counters, is_given=given is not None)
    if isinstance(cohort.options, VectorOptions):
        yield from _vectors(engine, cohort, tally)
        return

    def scored_batches() -> Iterator[Batch]:
        for batch, rejected in choose_candidates(engine, cohort, given):
            tally.count_input(batch, rejected)
            refuse_backfill(engine, batch.rows)
            yield _score_batch(engine, cohort, batch)

    for batch in select(cohort, scored_batches()):
        table = to_table(cohort, explain(engine, cohort, batch))
        if awaits_merge:
            yield "scored", table.append_column(PRIORITY, [batch.priority])
        else:
            yield "scored", nest_if_asked(table, cohort.columns, cohort.options)
        tally.count_output(batch)
        yield "rejected", tally.take_rejected(batch.rows)
    tally.finish()


def make_lists(engine: Engine, cohort: Cohort, asked: Rows) -> Batch:
    """For a backtest: the job's lists for these rows, each with its own history and as-of time."""
    batches = make_candidates(engine, cohort, asked)
    (lists,) = select(cohort, (_score_batch(engine, cohort, batch) for batch, _ in batches))
    return lists


def _score_batch(engine: Engine, cohort: Cohort, batch: Batch) -> Batch:
    if batch.is_retrieved:  # retrieval has already applied the rules
        return fill_capped_lists(engine, cohort, score_shortlist(engine, cohort, batch))
    return score(engine, cohort, apply_rules(cohort, batch))


def _vectors(engine: Engine, cohort: Cohort, tally: Tally) -> Iterator[tuple[Outcome, pa.Table]]:
    """For `dien-batch vectors`: one row for each user, in place of candidates and scores."""
    for users in in_groups(cohort.asked(), _ROWS_PER_VECTOR):
        tally.count_input(Batch(users), None)
        yield "scored", user_vectors(engine, cohort, users)
        cohort.counts.rows_written += len(users)
    yield "rejected", rejected_pairs(cohort, users[np.arange(0)], "")
    tally.finish()
