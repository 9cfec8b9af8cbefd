"""Why a backtest of clicks may not be trusted. Each reason is a cause and its fix, as sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dien_batch.evaluation._fingerprints import ENOUGH, recognized_events, share_trained_on
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation.clicks._impressions import LabelledRows
from dien_batch.evaluation.clicks._replay import Replay
from dien_batch.tables import Histories, example_ids

_FEW, _NEARLY_ALL = 0.05, 0.95
_ENOUGH_POSITIVES = 20
_MOST_EXPECTED = 0.9  # of the positives
_HIGH_ODDS = 1.6  # times training's. Keeping half of the negatives doubles them


def find_leaks(
    setup: Setup, shown: LabelledRows, replays: Mapping[str, Replay], ignore_time: bool
) -> list[str]:
    """The ways in which a model has seen the answers."""
    found = [_trained_on_answers(name, setup, shown, x.histories) for name, x in replays.items()]
    return list(
        filter(None, [*found, _histories_hold_answers(shown, replays["model"], ignore_time)])
    )


def find_doubts(setup: Setup, shown: LabelledRows, replays: Mapping[str, Replay]) -> list[str]:
    """Why the figures would say nothing of the model."""
    doubts, model = [], replays["model"]
    if shown.labels.all() or not shown.labels.any():
        doubts.append(f"Every sample has the label {int(shown.labels[0])}. Give all impressions.")
    if not model.rows.lengths.any():
        doubts.append(
            f"No sample has an earlier event of its user. The samples have the users "
            f"{example_ids(shown.user_ids)}, and the histories "
            f"{example_ids(model.histories.users.ids)}. Give the whole log, with ids spelled alike."
        )
    for name, replay in replays.items():
        rows, catalog, counters = replay.rows, replay.engine.encoders.items, replay.engine.counters
        is_counted = counters and replay.engine.encoders.spec.signals
        # On a news site all items may be new, and known from the refreshed counters alone.
        is_logged = is_counted and np.isin(rows.items, replay.histories.events).any()
        if not (is_logged or (rows.items < catalog.size).any()):
            doubts.append(
                f"--{name} knows no item of the samples, which have {example_ids(shown.item_ids)} "
                f"where the model has {example_ids(catalog.ids)}. Spell item ids as in training."
            )
        if is_counted and counters and rows.as_of is not None and _is_later(shown, setup, name):
            too_early = np.isfinite(rows.as_of) & (rows.as_of < counters.watermark)
            if too_early.mean() > _FEW:
                doubts.append(
                    f"The counters of --{name} are later than the samples, so it was scored "
                    "without them. Give the bundle as it was before `refresh`, or a later --as-of."
                )
    return doubts


def find_missing_negatives(
    setup: Setup, shown: LabelledRows, figures: Mapping[str, Any]
) -> list[str]:
    """Far more positives than training had, unless the model expects them, as of a good slot."""
    usual, rate = setup.model.encoders.seen.unknown_rates.get("positives"), shown.labels.mean()
    if usual is None or rate * (1 - usual) <= _HIGH_ODDS * usual * (1 - rate):
        return []
    model = figures["methods"]["model"]
    if model["calibration"] > _MOST_EXPECTED or model["intervals"]["calibration"][1] >= 1:
        return []
    return [
        f"{rate:.1%} of the samples are positive, where training's impressions had {usual:.1%}, so "
        "negatives seem to be left out, which spoils log loss and calibration. Give all "
        "impressions, or the share kept as --negative-rate, which is 1 if they are all there."
    ]


def _is_later(shown: LabelledRows, setup: Setup, name: str) -> bool:
    """Whether all samples are known to be later than all that a model was trained on."""
    latest = shown.times and setup.latest_trained(name)
    return bool(shown.times and latest and shown.times.after(latest).all())


def _trained_on_answers(name: str, setup: Setup, shown: LabelledRows, log: Histories) -> str | None:
    if _is_later(shown, setup, name):
        return None
    manifest = setup.bundles[name].manifest
    share = share_trained_on(manifest.trained_on, shown.user_ids, shown.item_ids, shown.labels)
    if shown.times and manifest.latest_event:
        if (
            share is not None
            and share < _FEW
            and _is_later_by_user(manifest.trained_on, shown, log)
        ):
            return None
        return (
            f"--{name} was trained on events up to {manifest.latest_event}, which is not before "
            "the first sample. Train with --until, and give that time as --as-of."
        )
    if share is None:
        setup.warn_unchecked(name)
    elif share > _NEARLY_ALL:
        return f"--{name} was trained on these samples. Judge it on others."
    return None


def _is_later_by_user(trained_on: Sequence[int], shown: LabelledRows, log: Histories) -> bool:
    """Whether each user's samples are later than all of their own training events."""
    assert shown.times
    if log.times is None:
        return False
    latest = np.full(log.users.size, -1)
    events = recognized_events(trained_on, log)
    latest[log.owners[events]] = events
    users = log.users.encode(shown.user_ids)
    rows = np.flatnonzero(latest[users] >= 0)
    if len(np.unique(users[rows])) < ENOUGH:
        return False
    trained, times = log.times.take(latest[users[rows]]).comparable_with(shown.times.take(rows))
    return bool((trained < times).all())


def _histories_hold_answers(shown: LabelledRows, replay: Replay, ignore_time: bool) -> str | None:
    """Whether positives have their own item in their history, and negatives do not."""
    rows, log, labels = replay.rows, replay.histories, shown.labels
    if min(labels.sum(), (~labels).sum()) < _ENOUGH_POSITIVES or not rows.lengths.any():
        return None
    if ignore_time:
        found, most = log.has_seen(rows.users, rows.items, rows.ends), 0.8
        where, fix = "in", "Give histories that end before the samples, or drop --ignore-time."
    else:
        found, most = (rows.lengths > 0) & (log.events[rows.ends - 1] == rows.items), 0.5
        where, fix = "last in", "Check that a click is never logged earlier than its impression."
    positives, negatives = found[labels].mean(), found[~labels].mean()
    if positives - negatives <= most:
        return None
    return (
        f"The sample's own item is {where} its history for {positives:.0%} of the positives and "
        f"{negatives:.0%} of the negatives. {fix}"
    )
