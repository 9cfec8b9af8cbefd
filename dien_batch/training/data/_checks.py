"""Checks that the training tables fit together, and that no sample's label leaks into its inputs.

Each gives `Measure`s, which `check_inputs` compares with the user's limits.
"""

from collections.abc import Iterator
from dataclasses import dataclass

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
    Vocabulary,
    example_ids,
    parts,
    sample_step,
    where,
)
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import Samples


@dataclass(frozen=True)
class LeakSettings:
    """How much evidence it takes to report a leak."""

    enough_rows: int = 20  # for a value's click rate to mean something
    rare_negatives: float = 0.02  # a value leaks if it has this share of its expected negatives
    # If this share of the positives have an event with their item, the log holds their clicks.
    logged_clicks: float = 0.8
    logged_clicks_without_times: float = 0.5  # lower, since the log may end before the samples


SETTINGS = LeakSettings()


@dataclass(frozen=True, eq=False)
class _IdColumn:
    """A column of ids, as indices into its vocabulary."""

    name: str
    vocabulary: Vocabulary
    rows: Indices

    def missing_from(self, other: "_IdColumn", check: str) -> Measure:
        """Count the rows whose id the other column lacks, and show unmatched ids of both."""
        is_unknown = self.vocabulary.translation_to(other.vocabulary) == UNKNOWN
        missing = sum(int(is_unknown[part].sum()) for part in parts(self.rows))
        ids, other_ids = self.vocabulary.ids, other.vocabulary.ids
        examples = {
            self.name: example_ids(ids.filter(is_unknown[1:]) or ids),
            other.name: example_ids(
                other_ids.filter(self.vocabulary.encode(other_ids) == UNKNOWN) or other_ids
            ),
        }
        return Measure(check, missing, len(self.rows), self.name, examples)


def find_mismatches(tables: Tables) -> Iterator[Measure]:
    """How many ids of each table the others lack."""
    histories, samples = tables.histories, tables.samples
    users = event_users = _IdColumn("the events' users", histories.users, histories.owners)
    items = event_items = _IdColumn("the events' items", histories.items, histories.events)
    if samples.labels is not None:
        users = _IdColumn("the samples' users", samples.user_ids, samples.users)
        items = _IdColumn("the samples' items", samples.item_ids, samples.items)
        pairs = [("cold_samples", users, event_users)]
        # On a news site the two may rightly share no item. An items table shows whether their ids
        # are spelled alike, so it is checked instead.
        pairs += [] if tables.items else [("samples_of_other_items", items, event_items)]
        for check, of_samples, of_events in pairs:
            # A small log of clicks matches few samples, but then most of its own rows match.
            if of_events.missing_from(of_samples, check).value > 0.5:
                yield of_samples.missing_from(of_events, check)
    if tables.items:
        table = _IdColumn("the items table", *Vocabulary.encoding(tables.items.ids))
        for side in dict.fromkeys([items, event_items]):
            yield side.missing_from(table, "items_without_row")
    if tables.users:
        table = _IdColumn("the users table", *Vocabulary.encoding(tables.users.ids))
        yield users.missing_from(table, "users_without_row")


def find_missing_histories(tables: Tables) -> Iterator[Measure]:
    """Whether no sample has a history. That is fine if they are their own log of one-time users."""
    samples = tables.samples
    if not (samples.labels is None or tables.sources.samples_are_the_log or samples.earlier.any()):
        yield Measure("no_earlier_event", len(samples), len(samples))


def find_leaks(
    samples: Samples, rows: Rows, histories: ShardedHistories, encoders: Encoders
) -> Iterator[Measure]:
    """Whether a context feature or an event gives labels away. The `rows` have exact histories."""
    if samples.labels is None:
        return
    step = sample_step(len(rows))  # of a large table, take all the samples of some users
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
    """How many positives have a value in `codes` [samples] that hardly any negative has."""
    # Rare values are judged together, so that an order's id counts as "has an order".
    is_rare = (np.bincount(codes)[codes] < SETTINGS.enough_rows) & (codes != UNKNOWN)
    codes = np.where(is_rare, codes.max() + 1, codes)
    rows, positives = np.bincount(codes), np.bincount(codes, labels)
    expected_negatives = rows * (1 - labels.mean())
    leaks = rows - positives <= SETTINGS.rare_negatives * expected_negatives
    return int(positives[leaks & (rows >= SETTINGS.enough_rows) & (expected_negatives >= 5)].sum())


def _own_clicks(
    samples: Samples, some: Indices, labels: Mask, rows: Rows, histories: ShardedHistories
) -> Measure:
    """Count the positives whose own click is in their history, because it was logged too early.

    A user who clicks an item again also has it in their history. But then the log has the new click
    too, at the sample's time or later. Or the log has no clicks of the samples at all, and then
    many positives have no event with their item.
    """
    users, ends = histories.known_users(rows.users), rows.ends
    items = samples.item_ids.translation_to(histories.items)[samples.items[some]]
    before, events_since = histories.earlier_interactions(users, items, ends)
    has_later_event = (
        histories.earlier_interactions(users, items, histories.starts[users + 1])[0] > before
    )

    # Judge only the last sample of a user and item: its click would pass for an earlier sample's.
    pairs = samples.users[some] * samples.item_ids.size + samples.items[some]
    judged = np.zeros(len(users), bool)
    judged[len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1]] = True
    logged_share = SETTINGS.logged_clicks_without_times
    if samples.times and histories.times:
        judged &= _within_the_log(histories, samples.times.take(some))
        logged_share = SETTINGS.logged_clicks
    positives, negatives = judged & labels, judged & ~labels

    count, in_history = 0, judged & (before > 0) & ~has_later_event
    for is_suspect in (in_history & (events_since == 0), in_history):  # as the last event, or any
        clicks = int(labels[is_suspect].sum())
        logged = clicks + (positives & has_later_event).sum()
        if clicks < SETTINGS.enough_rows or logged < logged_share * positives.sum():
            continue
        by_chance = (negatives & is_suspect).sum() / max(negatives.sum(), 1) * positives.sum()
        # If every impression is an event, the label can still leak through that event's action.
        codes = rows.events.get("features", np.empty((len(histories.events), 0), np.int64))
        actions = codes[(ends - 1 - events_since)[is_suspect]]
        by_action = max((_given_away(x, labels[is_suspect]) for x in actions.T), default=0)
        if clicks > 2 * by_chance or by_action > clicks / 2:
            count = clicks
    return Measure("own_clicks", count, int(positives.sum()))


def _within_the_log(histories: ShardedHistories, times: Times) -> Mask:
    """Which times are no later than the log's end plus the median gap between a user's events."""
    some = histories.sample()
    assert histories.times
    assert some.times
    with_end = [*some.times.values.chunks, pa.repeat(pc.max(histories.times.values), 1)]
    events, samples = Times(some.times.name, pa.chunked_array(with_end)).comparable_with(times)
    gaps = np.diff(events[:-1])[np.diff(some.owners) == 0]
    return samples <= events[-1] + (np.median(gaps) if len(gaps) else 0)
