"""Scoring impressions as the jobs would have, and comparing the scores with their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._config import DAY
from dien_batch._errors import DienError
from dien_batch.evaluation._checks import click_leaks, click_problems, missing_negatives
from dien_batch.evaluation._comparison import clearly_better_methods, compare_clicks
from dien_batch.evaluation._queries import period_starts, split_by, unit_in_seconds
from dien_batch.evaluation._report import render_clicks
from dien_batch.evaluation._setup import Judgement, Setup, truth_period
from dien_batch.evaluation.clicks._data import LabelledRows
from dien_batch.evaluation.clicks._scores import ClickScores
from dien_batch.options import BacktestOptions
from dien_batch.scoring import skipped_events
from dien_batch.tables import Floats, Indices, Mask, Table, Times, Timing, plain_table, read_labels

_SPANS = DAY // 24, DAY, 7 * DAY, 30 * DAY, 365 * DAY
_MAX_SPANS = 48  # `by_time` takes the shortest span that gives no more rows than this


def backtest_clicks(setup: Setup, flags: BacktestOptions) -> Judgement:
    _check_flags(setup, flags)
    log = _log_table(setup, flags)
    samples = LabelledRows(flags.samples, setup, flags)
    requests = samples.requests(flags.group_by) if flags.group_by else None
    segments = samples.segments(flags.by) if flags.by else {}

    events, labels = plain_table(log.read()), setup.encoders.spec.labels
    scored = {name: ClickScores(name, setup, events, samples) for name in setup.bundles}
    model, scores = scored["model"], {}
    for name, each in scored.items():  # of the model's first label, or else of their own first
        same_label = each.of_label(labels[0]) if labels else None
        scores[name] = each.probabilities[:, 0] if same_label is None else same_label
    if model.rates is not None:
        scores["rates"] = model.rates

    def compare(rows: Indices | Mask, labels: Mask, scores: Mapping[str, Floats]) -> dict[str, Any]:
        """`labels` are those of all the samples, and `scores` only those of `rows`."""
        groups = None if requests is None else requests[rows]
        users, weights = samples.users[rows], samples.weights[rows]
        return compare_clicks(labels[rows], scores, users, groups, weights)

    def figures(rows: Indices | Mask) -> dict[str, Any]:
        return compare(rows, samples.labels, {name: each[rows] for name, each in scores.items()})

    further = {}
    for label in labels[1:]:
        if (column := samples.column(label)) is not None:
            values = read_labels(column, label)
            rows = values.is_valid().to_numpy()
            found = {name: each.of_label(label) for name, each in scored.items()}
            own = {name: each[rows] for name, each in found.items() if each is not None}
            further[label] = compare(rows, values.fill_null(False).to_numpy(), own)

    # Permutation importance: the model's metrics minus those with one input shuffled.
    shuffled = {"model": scores["model"][model.kept], **model.shuffled()}
    gains = compare(model.kept, samples.labels, shuffled)["differences"]
    importance = dict(sorted(gains.items(), key=lambda pair: pair[1]["log_loss"]["mean"]))

    timing = setup.encoders.spec.timing or Timing.fit(model.histories, setup.clock)
    result: dict[str, Any] = {
        "truth_period": truth_period(samples.times, timing),
        "scored_every": samples.period,
        "group_by": flags.group_by,
        "negative_rate": flags.negative_rate or 1,
        "users_with_truth": samples.users_with_truth,
        "rows_skipped": samples.skipped,
        **figures(np.arange(len(model.rows))),
        "new_items": figures(model.rows.items >= setup.encoders.items.size),
        "new_users": figures(model.rows.lengths == 0),
        "by_time": {start: figures(rows) for start, rows in _spans(samples.times, timing).items()},
        "by_column": flags.by,
        "by": {value: figures(rows) for value, rows in segments.items()},
        "labels": further,
        "worth": {"rows": len(model.kept), "features": importance},
    }
    skipped = skipped_events(model.histories, log, model.layout)
    problems = list(click_problems(setup, samples, scored, skipped))
    if flags.negative_rate is None and not problems:
        problems = list(missing_negatives(setup, result))
    return Judgement(
        result,
        worse_than=clearly_better_methods(result),
        leaks=list(click_leaks(setup, samples, scored)),
        problems=problems,
        render=lambda whole: render_clicks(whole, samples, scores),
    )


def _check_flags(setup: Setup, flags: BacktestOptions) -> None:
    for name, bundle in setup.bundles.items():
        if bundle.encoders.spec.task == "next_item":
            raise DienError(
                f"--{name} gives the chance of being a user's next item, and not of a click. Judge "
                "its lists with --as-of or --truth, or train a click model with --samples."
            )
    if flags.negative_rate == 0:
        raise DienError("--negative-rate is the share of the negatives kept. Give one above 0.")
    timing = setup.encoders.spec.timing
    if setup.config.training.period and timing and not timing.seconds_per_unit:
        raise DienError(
            "--scored-every needs a model whose times are readings of a clock. Drop it."
        )


def _log_table(setup: Setup, flags: BacktestOptions) -> Table:
    """The histories; or else the samples, for a model whose training took them as its log."""
    encoders, models = setup.encoders, [each.encoders for each in setup.bundles.values()]
    table = flags.samples if flags.histories is None else flags.histories
    if flags.histories is None:
        events_have_labels = set(encoders.spec.labels[:1]) & set(encoders.event_columns)
        if not (events_have_labels or encoders.spec.filters_clicks):
            raise DienError("--model was trained with a table of events. Give it as --histories.")
        if flags.ignore_time:
            raise DienError(
                "With --ignore-time each sample would see its own label. Give --histories."
            )
        if (flags.negative_rate or 1) < 1 and not all(x.spec.reads_only_clicks for x in models):
            raise DienError(
                "With few negatives, the samples are not the log that a job counts from. Give that "
                "log as --histories."
            )
    layouts = [each.layout(table.schema, setup.columns, table.role) for each in models]
    return table.select([name for layout in layouts for name in layout.names])


def _spans(times: Times | None, timing: Timing | None) -> dict[str, Indices]:
    """The rows of each hour, day or longer span, by its start. Without real times, by decile."""
    if times is None:
        return {}
    numbers = times.floats()
    if unit := unit_in_seconds(times, timing):
        span = next((x for x in _SPANS if np.ptp(numbers) * unit <= x * _MAX_SPANS), _SPANS[-1])
        starts = period_starts(times, span, timing)
    else:
        edges = np.quantile(numbers, np.arange(10) / 10, method="lower")
        firsts = edges[edges.searchsorted(numbers, "right") - 1]
        starts = Times(times.name, pa.chunked_array([firsts]))
    return {str(starts.take(rows[:1]).latest()): rows for rows in split_by(starts.floats())}
