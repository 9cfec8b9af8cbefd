"""Why a backtest's figures cannot be believed. Each finding is a cause and its fix, in sentences.

A leak is a way in which a model has seen the answers. A problem is any other reason.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import (
    MIN_MATCHES,
    event_fingerprints,
    next_fingerprints,
    recognized_events,
    share_trained_on,
)
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation.clicks._data import LabelledRows
from dien_batch.evaluation.clicks._scores import ClickScores
from dien_batch.evaluation.lists._data import ListData
from dien_batch.retrieval import Pairs
from dien_batch.scoring import Counts, Measure, compare_log, count_log
from dien_batch.tables import EventColumns, Histories, Indices, Times, example_ids, scramble


@dataclass(frozen=True)
class LeakThresholds:
    """Each is wide, since a false alarm fails a good model."""

    few: float = 0.05  # a smaller share may be noise
    nearly_all: float = 0.95
    habitual_repeats: float = 0.8  # where more latest events are repeats, the next is one too
    min_rows_per_label: int = 20  # to compare the positives' histories with the negatives'
    own_item_anywhere: float = 0.8  # the most by which more positives may have it in their history
    own_item_last: float = 0.5  # likewise as the last event, where a repeat is less usual
    positive_odds: float = 1.6  # times training's. Keeping half of the negatives doubles them
    predicted_positives: float = 0.9  # a model that predicts more than this share expected them


_LIMITS = LeakThresholds()
_log = logging.getLogger(__name__)


def list_leaks(setup: Setup, data: ListData) -> Iterator[str]:
    for name in setup.bundles:
        if leak := _trained_on_truth(name, setup, data) or _refreshed_with_truth(name, setup, data):
            yield leak
    if setup.as_of is None and (_truth_is_in_histories(data) or _histories_end_in_truth(data)):
        yield (
            "The histories hold the events of the truth. "
            "Take the truth out of the histories, and out of training."
        )


def list_problems(
    setup: Setup, data: ListData, lists: Mapping[str, Pairs], targets: Pairs
) -> Iterator[str]:
    yield from _unusable_rows(setup, data.unusable)
    if not data.filters_clicks:  # else the log rightly has more events than the model reads
        yield from _another_kind_of_log("model", setup, data.log.histories, data.layout)

    # In each of these cases the figures would be the same for any model.
    items, known = data.queries.targets.items, data.encoders["model"].items
    ids = data.items.decode(items)
    if setup.as_of and data.share_with_history < _LIMITS.few:
        yield (
            f"Only {data.share_with_history:.1%} of the active users had a history at the cut-off, "
            "so hardly anybody gets a list. For anonymous sessions, give --scored-every 0."
        )
    elif not known.encode(ids).any():
        yield (
            f"--model knows no item of the truth, which has {example_ids(ids)} where the model has "
            f"{example_ids(known.ids)}. Spell item ids as in training."
        )
    elif not data.listable[items].any():
        yield "No list may hold any item of the truth. Check --available and --against."
    elif len(lists["model"].rows) == 0:
        yield "The rules left the model no list. Check --active-since, --only-seen and --exclude."
    elif "lists" in lists and len(lists["lists"].rows) == 0:
        yield "--lists has no list that a judged user had by their cut-off. Check its times."
    elif "against" in lists and not any(pairs.is_in(targets).any() for pairs in lists.values()):
        yield "No method listed any item of the truth, so nothing was compared. Give more truth."


def click_leaks(
    setup: Setup, samples: LabelledRows, scored: Mapping[str, ClickScores]
) -> Iterator[str]:
    for name, each in scored.items():
        if leak := _trained_on_samples(name, setup, samples, each.histories):
            yield leak

    # A click that is in its own sample's history shows in the positives, and not in the negatives.
    rows, log, labels = scored["model"].rows, scored["model"].histories, samples.labels
    if min(labels.sum(), (~labels).sum()) < _LIMITS.min_rows_per_label or not rows.lengths.any():
        return
    if samples.period is None:
        found, limit = log.has_seen(rows.users, rows.items, rows.ends), _LIMITS.own_item_anywhere
        where, fix = "in", "Give histories that end before the samples, or drop --ignore-time."
    else:
        found = (rows.lengths > 0) & (log.events[rows.ends - 1] == rows.items)
        where, fix = "last in", "Check that a click is never logged earlier than its impression."
        limit = _LIMITS.own_item_last
    positives, negatives = found[labels].mean(), found[~labels].mean()
    if positives - negatives > limit:
        yield (
            f"The sample's own item is {where} its history for {positives:.0%} of the positives "
            f"and {negatives:.0%} of the negatives. {fix}"
        )


def click_problems(
    setup: Setup, samples: LabelledRows, scored: Mapping[str, ClickScores], skipped: Measure
) -> Iterator[str]:
    """`skipped` counts the unusable events of the histories."""
    yield from _unusable_rows(setup, [samples.unusable, skipped])
    if samples.labels.all() or not samples.labels.any():
        yield f"Every sample has the label {int(samples.labels[0])}. Give all impressions."
    if not scored["model"].rows.lengths.any():
        users = scored["model"].histories.users
        yield (
            f"No sample has an earlier event of its user. The samples have the users "
            f"{example_ids(samples.user_ids)}, and the histories {example_ids(users.ids)}. "
            "Give the whole log, with ids spelled alike."
        )
    for name, each in scored.items():
        rows, catalog = each.rows, each.engine.encoders.items
        counters = each.engine.counters if each.engine.encoders.spec.signals else None
        # On a news site all items may be new, and known from the refreshed counters alone.
        is_counted = counters and np.isin(rows.items, each.histories.events).any()
        if not (is_counted or (rows.items < catalog.size).any()):
            yield (
                f"--{name} knows no item of the samples, which have "
                f"{example_ids(samples.item_ids)} where the model has {example_ids(catalog.ids)}. "
                "Spell item ids as in training."
            )
        if counters and rows.as_of is not None and _are_after_training(name, setup, samples):
            too_early = np.isfinite(rows.as_of) & (rows.as_of < counters.watermark)
            if too_early.mean() > _LIMITS.few:
                yield (
                    f"The counters of --{name} are later than the samples, so it was scored "
                    "without them. Give the bundle as it was before `refresh`, or a later --as-of."
                )
    for name, each in scored.items():
        yield from _another_kind_of_log(name, setup, each.histories, each.layout)


def missing_negatives(setup: Setup, figures: Mapping[str, Any]) -> Iterator[str]:
    """Far more positives than in training, unless the model predicts them, as for a good slot."""
    usual, model = setup.encoders.seen.unknown_rates.get("positives"), figures["methods"]["model"]
    rate = figures["positives"] / figures["rows"]
    if usual is None or rate * (1 - usual) <= _LIMITS.positive_odds * usual * (1 - rate):
        return
    at_most = model["intervals"]["calibration"][1]
    if model["calibration"] <= _LIMITS.predicted_positives and at_most < 1:
        yield (
            f"{rate:.1%} of the samples are positive, where training's impressions had "
            f"{usual:.1%}, so negatives seem to be left out, which spoils log loss and "
            "calibration. Give all impressions, or the share kept as --negative-rate, which is 1 "
            "if they are all there."
        )


def _unusable_rows(setup: Setup, measures: Iterable[Measure]) -> Iterator[str]:
    """Where a job would refuse so many unusable rows, figures on the other rows say little."""
    stored_as = {"skipped_events": "skipped_events", "skipped_samples": "rejected"}
    for each in measures:
        each = replace(each, usual=setup.encoders.seen.unknown_rates.get(stored_as[each.check]))
        if each.value > each.default_limit():
            yield (
                f"{each.describe()}. Check those columns of the {each.detail} table for nulls and "
                "for their types, or leave out rows that are meant to have none."
            )


def _another_kind_of_log(
    name: str, setup: Setup, histories: Histories, layout: EventColumns
) -> Iterator[str]:
    """What a job would refuse, such as impressions for a model that was trained on clicks."""
    encoders = setup.bundles[name].encoders
    count_log(counts := Counts(), encoders, histories, layout)
    for each in compare_log(counts, encoders.seen.unknown_rates):
        if each.value > each.default_limit():
            yield f"For --{name}, {each.describe()}. {each.fix}."


def _warn_unchecked(name: str) -> None:
    _log.warning(
        f"Cannot tell whether --{name} was trained on the answers: it does not record "
        "enough of what it was trained on. Train it again with this release."
    )


def _trained_on_truth(name: str, setup: Setup, data: ListData) -> str | None:
    """By the time of the model's latest training event, and by its fingerprints."""
    manifest, latest = setup.bundles[name].manifest, setup.trained_until(name)
    histories, trained_on = data.log.histories, manifest.trained_on
    how_long = f"--{name} was trained on events up to {manifest.latest_event}"
    if setup.as_of and latest and not latest.before(setup.as_of)[0]:
        return f"{how_long}, which is not before --as-of. Train with --until set to that time."

    rows, items = data.truth_events
    users, ends = data.queries.users[rows], data.queries.ends[rows]
    answers = next_fingerprints(histories, users, data.items.decode(items), ends)
    if (seen := int(np.isin(trained_on, answers).sum())) >= MIN_MATCHES:
        return (
            f"--{name} was trained on the truth: of a small sample of its events, {seen} are "
            "there. Take the truth out of the events, and train again."
        )

    if latest is None or histories.times is None:
        if not trained_on:
            _warn_unchecked(name)
        return None
    # Training that went on past the histories may have seen a --truth, unless that is later still.
    if setup.as_of or not histories.times.before(latest).all() or _truth_is_after(latest, data):
        return None
    if np.isin(trained_on, event_fingerprints(histories)).sum() >= MIN_MATCHES:
        return None  # the later events were other users': these users' ended with the histories
    return (
        f"{how_long}, later than any in the histories. Train on the histories alone, or give the "
        "truth its timestamps if it is later still."
    )


def _refreshed_with_truth(name: str, setup: Setup, data: ListData) -> str | None:
    retriever, timing = setup.bundles[name].retriever, setup.bundles[name].encoders.spec.timing
    until = retriever and retriever.refreshed_until
    if not (until and timing and data.log.histories.times) or until < data.start:
        return None
    if not setup.as_of and data.truth_times and until < timing.read(data.truth_times).min():
        return None
    return (
        f"--{name} was refreshed with events up to {timing.show(until)}, which is after the "
        "lists are made. Give the bundle as it was exported: the backtest refreshes it itself."
    )


def _truth_is_after(time: Times, data: ListData) -> bool:
    with suppress(DienError):  # times that cannot be compared show nothing
        return data.truth_times is not None and bool(data.truth_times.after(time).all())
    return False


def _truth_is_in_histories(data: ListData) -> bool:
    """Whether its (user, item, time) rows are there far more often than the log repeats a row."""
    log, (rows, items) = data.log.histories, data.truth_events
    if log.times is None or data.truth_times is None:
        return False

    def hashes(users: Indices, items: Indices, times: np.ndarray) -> np.ndarray:
        pairs = scramble(scramble(users.astype(np.uint64)) ^ items.astype(np.uint64))
        return pairs ^ times.astype(np.float64).view(np.uint64)

    own = np.flatnonzero(np.isin(log.owners, data.queries.users))
    with suppress(DienError):  # times that cannot be compared show nothing
        times, truth_times = log.times.take(own).comparable_with(data.truth_times)
        events = np.unique(hashes(log.owners[own], log.events[own], times))
        found = np.isin(hashes(data.queries.users[rows], items, truth_times), events)
        duplicates = 1 - len(events) / max(len(own), 1)
        limit = min(_LIMITS.few + 2 * duplicates, _LIMITS.nearly_all)
        return bool(found.sum() >= MIN_MATCHES and found.mean() > limit)
    return False


def _histories_end_in_truth(data: ListData) -> bool:
    """Whether nearly every user's latest item is in the truth, though users seldom repeat items."""
    log, rows = data.log.histories, np.flatnonzero(data.lengths > 1)
    if len(rows) < MIN_MATCHES:
        return False
    if log.times and _truth_is_after(log.times.take(np.array([log.times.floats().argmax()])), data):
        return False
    latest = data.queries.ends[rows] - 1
    in_truth = Pairs(rows, log.events[latest]).is_in(data.truth_events).mean()
    repeats = log.has_seen(data.queries.users[rows], log.events[latest], latest).mean()
    return bool(in_truth > _LIMITS.nearly_all and repeats < _LIMITS.habitual_repeats)


def _are_after_training(name: str, setup: Setup, samples: LabelledRows) -> bool:
    latest = samples.times and setup.trained_until(name)
    return bool(samples.times and latest and samples.times.after(latest).all())


def _trained_on_samples(
    name: str, setup: Setup, samples: LabelledRows, log: Histories
) -> str | None:
    """Samples may overlap training in time if they are each user's last ones, held out."""
    if _are_after_training(name, setup, samples):
        return None
    manifest = setup.bundles[name].manifest
    trained_on = manifest.trained_on
    share = share_trained_on(trained_on, samples.user_ids, samples.item_ids, samples.labels)
    if samples.times and manifest.latest_event:
        if share is not None and share < _LIMITS.few and _follow_training(trained_on, samples, log):
            return None
        return (
            f"--{name} was trained on events up to {manifest.latest_event}, which is not before "
            "the first sample. Train with --until, and give that time as --as-of."
        )
    if share is None:
        _warn_unchecked(name)
    elif share > _LIMITS.nearly_all:
        return f"--{name} was trained on these samples. Judge it on others."
    return None


def _follow_training(trained_on: Sequence[int], samples: LabelledRows, log: Histories) -> bool:
    """Whether each user's samples are later than that user's own last training event."""
    if log.times is None or samples.times is None:
        return False
    latest = np.full(log.users.size, -1)
    events = recognized_events(trained_on, log)
    latest[log.owners[events]] = events
    users = log.users.encode(samples.user_ids)
    rows = np.flatnonzero(latest[users] >= 0)
    if len(np.unique(users[rows])) < MIN_MATCHES:
        return False
    trained, times = log.times.take(latest[users[rows]]).comparable_with(samples.times.take(rows))
    return bool((trained < times).all())
