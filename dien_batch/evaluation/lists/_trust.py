"""Why a backtest of lists may not be trusted. Each reason is a cause and its fix, as sentences."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import ENOUGH, event_fingerprints, next_fingerprints
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation.lists._trial import Trial
from dien_batch.retrieval import Pairs
from dien_batch.tables import UNKNOWN, Indices, Mask, Times, example_ids, scramble

_FEW, _MOST, _NEARLY_ALL = 0.05, 0.8, 0.95


def find_leaks(setup: Setup, data: Trial) -> list[str]:
    """The ways in which a model has seen the answers."""
    found = [
        _trained_on_answers(name, setup, data) or _refreshed_with_answers(name, setup, data)
        for name in setup.bundles
    ]
    if setup.as_of is None and (_truth_is_in_histories(data) or _histories_end_in_truth(data)):
        found.append(
            "The histories hold the events of the truth. "
            "Take the truth out of the histories, and out of training."
        )
    return list(filter(None, found))


def find_doubts(
    setup: Setup, data: Trial, lists: Mapping[str, Pairs], targets: Pairs, catalog: Mask
) -> list[str]:
    """Why the figures would say nothing, however good the model. Lists hold the `catalog`."""
    items, known = data.queries.targets.items, data.encoders["model"].items
    ids = data.items.decode(items)
    if setup.as_of and data.share_known < _FEW:
        return [
            f"Only {data.share_known:.1%} of those who came had a history at the cut-off, so the "
            "lists are hardly for anybody. For anonymous sessions, give --scored-every 0."
        ]
    if (known.encode(ids) == UNKNOWN).all():
        return [
            f"--model knows no item of the truth, which has {example_ids(ids)} where the model has "
            f"{example_ids(known.ids)}. Spell item ids as in training."
        ]
    if not catalog[items].any():
        return ["No list may hold any item of the truth. Check --available and --against."]
    if len(lists["model"].rows) == 0:
        return [
            "The rules left the model no list. Check --active-since, --only-seen and --exclude."
        ]
    if "lists" in lists and len(lists["lists"].rows) == 0:
        return ["--lists has no list that a judged user had by their cut-off. Check its times."]
    if "against" in lists and not any(pairs.is_in(targets).any() for pairs in lists.values()):
        return ["No method listed any item of the truth, so nothing was compared. Give more truth."]
    return []


def _refreshed_with_answers(name: str, setup: Setup, data: Trial) -> str | None:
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


def _trained_on_answers(name: str, setup: Setup, data: Trial) -> str | None:
    manifest, times, as_of = setup.bundles[name].manifest, data.log.histories.times, setup.as_of
    latest, trained_on = setup.latest_trained(name), manifest.trained_on
    how_long = f"--{name} was trained on events up to {manifest.latest_event}"
    if as_of and latest and not latest.before(as_of)[0]:
        return f"{how_long}, which is not before --as-of. Train with --until set to that time."

    rows, items = data.truth_events
    users, ends = data.queries.users[rows], data.queries.ends[rows]
    answers = next_fingerprints(data.log.histories, users, data.items.decode(items), ends)
    if (seen := int(np.isin(trained_on, answers).sum())) >= ENOUGH:
        return (
            f"--{name} was trained on the truth: of a small sample of its events, {seen} are "
            "there. Take the truth out of the events, and train again."
        )

    if latest is None or times is None:
        if not trained_on:
            setup.warn_unchecked(name)
        return None
    if as_of or not times.before(latest).all() or _truth_is_after(latest, data):
        return None
    if np.isin(trained_on, event_fingerprints(data.log.histories)).sum() >= ENOUGH:
        return None  # for these users training ended where the histories do; others' went on
    return (
        f"{how_long}, later than any in the histories. Train on the histories alone, or give the "
        "truth its timestamps if it is later still."
    )


def _truth_is_after(time: Times, data: Trial) -> bool:
    with suppress(DienError):  # times that cannot be compared show nothing
        return data.truth_times is not None and bool(data.truth_times.after(time).all())
    return False


def _truth_is_in_histories(data: Trial) -> bool:
    """Whether its user, item and time are there, far more often than the log repeats a row."""
    log, (rows, items) = data.log.histories, data.truth_events
    if log.times is None or data.truth_times is None:
        return False
    own = np.flatnonzero(np.isin(log.owners, data.queries.users))
    with suppress(DienError):
        times, truth_times = log.times.take(own).comparable_with(data.truth_times)
        events = np.unique(_event_keys(log.owners[own], log.events[own], times))
        found = np.isin(_event_keys(data.queries.users[rows], items, truth_times), events)
        usual = 1 - len(events) / max(len(own), 1)
        return bool(found.sum() >= ENOUGH and found.mean() > min(_FEW + 2 * usual, _NEARLY_ALL))
    return False


def _event_keys(users: Indices, items: Indices, times: np.ndarray) -> np.ndarray:
    pairs = scramble(scramble(users.astype(np.uint64)) ^ items.astype(np.uint64))
    return pairs ^ times.astype(np.float64).view(np.uint64)


def _histories_end_in_truth(data: Trial) -> bool:
    """Without times: whether nearly all latest items are in the truth, and habit is no excuse."""
    log, rows = data.log.histories, np.flatnonzero(data.lengths > 1)
    if len(rows) < ENOUGH:
        return False
    latest = data.queries.ends[rows] - 1
    if log.times and _truth_is_after(log.times.take(np.array([log.times.floats().argmax()])), data):
        return False
    in_truth = Pairs(rows, log.events[latest]).is_in(Pairs.merge([data.truth_events]))
    is_repeat = log.has_seen(data.queries.users[rows], log.events[latest], latest)
    return bool(in_truth.mean() > _NEARLY_ALL and is_repeat.mean() < _MOST)
