"""Scoring impressions as the jobs would have, and comparing the scores with their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._period import period_of, period_starts, seconds_per_unit
from dien_batch.evaluation._queries import split_by
from dien_batch.evaluation._setup import Judgement, Setup
from dien_batch.evaluation.clicks._figures import clearly_better_methods, compare_clicks
from dien_batch.evaluation.clicks._importance import permutation_importance
from dien_batch.evaluation.clicks._impressions import LabelledRows
from dien_batch.evaluation.clicks._replay import Replay
from dien_batch.evaluation.clicks._report import render_clicks
from dien_batch.evaluation.clicks._trust import find_doubts, find_leaks, find_missing_negatives
from dien_batch.options import BacktestOptions
from dien_batch.scoring import skipped_events
from dien_batch.tables import (
    Floats,
    Indices,
    Mask,
    Table,
    Times,
    Timing,
    open_table,
    plain_table,
    read_labels,
)

_HOUR, _DAY = 3600, 86_400
_SPANS, _MAX_SPANS = (_HOUR, _DAY, 7 * _DAY, 30 * _DAY, 365 * _DAY), 48


def backtest_clicks(setup: Setup, own: BacktestOptions) -> Judgement:
    for name, bundle in setup.bundles.items():
        if bundle.encoders.spec.task == "next_item":
            raise DienError(
                f"--{name} gives the chance of being a user's next item, and not of a click. Judge "
                "its lists with --as-of or --truth, or train a click model with --samples."
            )
    if own.negative_rate == 0:
        raise DienError("--negative-rate is the share of the negatives kept. Give one above 0.")
    samples, encoders = open_table(own.samples, "samples"), setup.model.encoders
    has_no_clock = encoders.spec.timing and not encoders.spec.timing.seconds_per_unit
    if setup.scored_every and setup.period and has_no_clock:
        raise DienError(
            "--scored-every needs a model whose times are readings of a clock. Drop it."
        )
    log = _log_table(samples, setup, own)
    shown = LabelledRows.read(samples, setup, own)
    groups, by = shown.groups(own.group_by), shown.parts_by(own.by, setup.columns.user_id)

    events = plain_table(log.read())
    replays = {x: Replay.run(x, setup, events, shown, own.ignore_time) for x in setup.bundles}
    model = replays["model"]
    scores = _first_scores(replays)

    def figures(
        rows: Indices | Mask, labels: Mask = shown.labels, scores: Mapping[str, Floats] = scores
    ) -> dict[str, Any]:
        chosen = {name: each[rows] for name, each in scores.items()}
        within = None if groups is None else groups[rows]
        return compare_clicks(labels[rows], chosen, shown.users[rows], within, shown.weights[rows])

    further = {}
    for label in encoders.spec.labels[1:]:
        if (column := shown.column(label)) is not None:
            values = read_labels(column, label)
            given = {name: replay.of_label(label) for name, replay in replays.items()}
            further[label] = figures(
                values.is_valid().to_numpy(),
                values.fill_null(False).to_numpy(),
                {name: each for name, each in given.items() if each is not None},
            )

    timing = encoders.spec.timing or Timing.fit(model.histories, setup.clock)
    result: dict[str, Any] = {
        "truth_period": period_of(shown.times, timing),
        "scored_every": None if own.ignore_time else setup.period,
        "group_by": own.group_by,
        "negative_rate": own.negative_rate or 1,
        "users_with_truth": shown.users_with_truth,
        "rows_skipped": shown.skipped,
        **figures(np.arange(len(shown))),
        "new_items": figures(model.rows.items >= encoders.items.size),
        "new_users": figures(model.rows.lengths == 0),
        "by_time": {start: figures(rows) for start, rows in _spans(shown.times, timing).items()},
        "by_column": own.by,
        "by": {value: figures(rows) for value, rows in by.items()},
        "labels": further,
        "worth": permutation_importance(model, shown, groups),
    }
    unusable = shown.unusable, skipped_events(model.histories, log, model.layout)
    doubts = setup.doubt_skipped(*unusable) + find_doubts(setup, shown, replays)
    for name, replay in replays.items():
        doubts += setup.doubt_log(name, replay.histories, replay.layout)
    if own.negative_rate is None and not doubts:
        doubts = find_missing_negatives(setup, shown, result)
    return Judgement(
        result,
        worse_than=clearly_better_methods(result),
        leaks=find_leaks(setup, shown, replays, own.ignore_time),
        doubts=doubts,
        render=lambda whole: render_clicks(whole, shown, scores),
    )


def _log_table(samples: Table, setup: Setup, own: BacktestOptions) -> Table:
    """The histories; or else the samples, for a model whose training took them as its log."""
    encoders, models = setup.model.encoders, [each.encoders for each in setup.bundles.values()]
    has_labels = set(encoders.spec.labels[:1]) & set(encoders.event_columns)
    if own.histories is not None:
        table = open_table(own.histories, "histories")
    elif not (has_labels or encoders.spec.filters_clicks):
        raise DienError("--model was trained with a table of events. Give it as --histories.")
    elif own.ignore_time:
        raise DienError("With --ignore-time each sample would see its own label. Give --histories.")
    elif (own.negative_rate or 1) < 1 and not all(each.spec.reads_only_clicks for each in models):
        raise DienError(
            "With few negatives, the samples are not the log that a job counts from. Give that "
            "log as --histories."
        )
    else:
        table = samples
    layouts = [each.layout(table.schema, setup.columns, table.role) for each in models]
    return table.select([name for layout in layouts for name in layout.names])


def _first_scores(replays: Mapping[str, Replay]) -> dict[str, Floats]:
    """Each method's probabilities of the model's first label."""
    scores, model = {}, replays["model"]
    for name, replay in replays.items():
        named = [replay.of_label(label) for label in model.engine.encoders.spec.labels[:1]]
        scores[name] = named[0] if named and named[0] is not None else replay.probabilities[:, 0]
    return scores if model.rates is None else scores | {"rates": model.rates}


def _spans(times: Times | None, timing: Timing | None) -> dict[str, Indices]:
    """The rows of each hour, day or longer span, by its start. Without a clock, of each tenth."""
    if times is None:
        return {}
    numbers = times.floats()
    if unit := seconds_per_unit(times, timing):
        span = next((x for x in _SPANS if np.ptp(numbers) * unit <= x * _MAX_SPANS), _SPANS[-1])
        starts = period_starts(times, span, timing)
    else:
        edges = np.quantile(numbers, np.arange(10) / 10, method="lower")
        firsts = edges[edges.searchsorted(numbers, "right") - 1]
        starts = Times(times.name, pa.chunked_array([firsts]))
    return {str(starts.take(rows[:1]).latest()): rows for rows in split_by(starts.floats())}
