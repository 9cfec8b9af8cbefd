"""Whether a sample's own answer is among its inputs: as a feature, or as an event."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.scoring import Measure
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    Indices,
    Mask,
    Rows,
    ShardedHistories,
    Times,
    parts,
    sample_step,
    where,
)
from dien_batch.training.data._samples import Samples

_ENOUGH_ROWS = 20  # for a value's click rate to mean something
_RARE_MISSES = 0.02  # of the usual share of negatives
# Of the positives: where so many have an event with their item, the log holds the samples' clicks.
_MOST_CLICKS, _MOST_CLICKS_WITHOUT_TIMES = 0.8, 0.5


def find_leaks(
    samples: Samples, rows: Rows, histories: ShardedHistories, encoders: Encoders
) -> Iterator[Measure]:
    """The rows have their exact histories. An event log has no answers to leak."""
    if samples.labels is None:
        return
    step = sample_step(len(rows))  # of a large table, all the samples of some users tell
    some = np.concatenate(list(where((x - 1) % step == 0 for x in parts(samples.users))))
    rows, all_labels = rows[some], samples.labels[some]
    for name, column in zip(encoders.spec.labels, all_labels.T, strict=True):
        known = ~np.isnan(column)
        labels = column[known] == 1
        for field, codes in zip(encoders.context, rows.context.T, strict=True):
            count, detail = _given_away(codes[known], labels), f"{field.spec.name!r}"
            yield Measure("leaking_feature", count, int(labels.sum()), detail, {"label": name})
    yield _own_clicks(samples, some, all_labels[:, 0] == 1, rows, histories)


def _given_away(codes: Indices, labels: Mask) -> int:
    """How many positives have a value of `codes` [samples] that is hardly ever a negative's."""
    # Rare values are judged together, so that an order's id counts as "has an order".
    is_rare = (np.bincount(codes)[codes] < _ENOUGH_ROWS) & (codes != UNKNOWN)
    codes = np.where(is_rare, codes.max() + 1, codes)
    rows, positives = np.bincount(codes), np.bincount(codes, labels)
    negatives_by_chance = rows * (1 - labels.mean())
    is_sure = (rows - positives <= _RARE_MISSES * negatives_by_chance) & (rows >= _ENOUGH_ROWS)
    return int(positives[is_sure & (negatives_by_chance >= 5)].sum())


def _own_clicks(
    samples: Samples, some: Indices, labels: Mask, rows: Rows, histories: ShardedHistories
) -> Measure:
    """The positives whose own click is in their history, since its time is a little early.

    A user who clicks an item again also has it in their history. But then the log has the new click
    too, at the sample's time or later. Or the log has no clicks of the samples at all, and then
    many positives have no event with their item.
    """
    users, ends = histories.known_users(rows.users), rows.ends
    items = samples.item_ids.translation_to(histories.items)[samples.items[some]]
    before, events_since = histories.sightings(users, items, ends)
    is_logged = histories.sightings(users, items, histories.starts[users + 1])[0] > before

    # Only a pair's last sample can tell: a later one's click would pass for an earlier one's.
    pairs = samples.users[some] * samples.item_ids.size + samples.items[some]
    judged = np.zeros(len(users), bool)
    judged[len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1]] = True
    most = _MOST_CLICKS_WITHOUT_TIMES
    if samples.times and histories.times:
        judged &= _within_the_log(histories, samples.times.take(some))
        most = _MOST_CLICKS
    positives, negatives = judged & labels, judged & ~labels

    count = 0
    in_history = (before > 0) & ~is_logged
    for sees_it in (in_history & (events_since == 0), in_history):
        seeing = np.flatnonzero(judged & sees_it)
        clicks = int(labels[seeing].sum())
        has_event = clicks + (positives & is_logged).sum()
        if clicks < _ENOUGH_ROWS or has_event < most * positives.sum():
            continue
        by_chance = (negatives & sees_it).sum() / max(negatives.sum(), 1) * positives.sum()
        # If every impression is an event, the label can still leak through its action.
        codes = rows.events.get("features", np.empty((len(histories.events), 0), np.int64))
        actions = codes[ends[seeing] - 1 - events_since[seeing]]
        told = [_given_away(column, labels[seeing]) for column in actions.T]
        if clicks > 2 * by_chance or max(told, default=0) > clicks / 2:
            count = clicks
    return Measure("own_clicks", count, int(positives.sum()))


def _within_the_log(histories: ShardedHistories, times: Times) -> Mask:
    """Which times are no later than the log's end, give or take a user's usual gap."""
    some = histories.sample()
    assert histories.times
    assert some.times
    with_end = pa.chunked_array(
        [*some.times.values.chunks, pa.repeat(pc.max(histories.times.values), 1)]
    )
    events, samples = Times(some.times.name, with_end).comparable_with(times)
    gaps = np.diff(events[:-1])[np.diff(some.owners) == 0]
    return samples <= events[-1] + (np.median(gaps) if len(gaps) else 0)
