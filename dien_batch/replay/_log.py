"""A log as a recipe reads it: when each event became known, and which events count."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from dien_batch._config import Recipe
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    Floats,
    Histories,
    Indices,
    Mask,
    Scratch,
    Times,
    Timing,
    Vocabulary,
    feature_categories,
    feature_column,
    look_up,
    parts,
    positions_in_groups,
    shard_spans,
    slices,
    time_parts,
)

_Histories = TypeVar("_Histories", bound=Histories)
SESSION_PAUSE = 1800
"""In seconds. A longer pause between two events of a user starts a new session."""


class CountedEvents(NamedTuple):
    """The events that count, in time order. Each array is [events]."""

    item_ids: Vocabulary
    items: Indices
    positions: Indices
    """Each one's position among the events of the histories."""
    times: np.ndarray
    """When each became known, by `Log.known_at`. A job at that time or later counts it."""
    values: np.ndarray
    """[events, 1 + actions]: a column of True, and then whether the event has each action."""

    def where(self, chosen: np.ndarray | slice) -> "CountedEvents":
        return CountedEvents(self.item_ids, *(each[chosen] for each in self[1:]))

    def between(self, after: float, until: float) -> "CountedEvents":
        """Those that a job at `until` knows, and one at `after` did not. Nothing is copied."""
        return self.where(slice(*self.times.searchsorted([after, until], "right")))

    def parts(self) -> list["CountedEvents"]:
        """A large log is on disk, and too long to work on at once."""
        return [self.where(part) for part in slices(len(self.times))]


@dataclass(frozen=True)
class Log:
    """Histories with their recipe. Arrays as long as the log are built by shard, in `scratch`."""

    histories: Histories
    times: np.ndarray
    """[events], as `read_times` gives them."""
    timing: Timing | None
    recipe: Recipe
    scratch: Scratch
    actions: np.ndarray | None = None
    """[events, actions], for a click model."""
    hidden: Mask | None = None
    """[events]: those that must not be counted, such as the answers of a validation."""

    @classmethod
    def for_model(cls, histories: Histories, encoders: Encoders, scratch: Scratch) -> "Log":
        """Read as the model's training log was. The histories have `Encoders.layout`'s columns."""
        histories = with_positives(histories, encoders.spec.recipe.target_weights, scratch)
        actions = None
        if encoders.spec.actions:
            extras = pa.table(histories.extras)
            actions = scratch.array(encoders.encode_actions(extras[x]) for x in slices(len(extras)))
        times = read_times(histories.times, len(histories.events), encoders.spec.timing, scratch)
        return cls(histories, times, encoders.spec.timing, encoders.spec.recipe, scratch, actions)

    @property
    def has_clock(self) -> bool:
        return are_clock_times(self.histories.times, self.timing)

    @property
    def spans(self) -> list[slice]:
        """The events of each shard."""
        return shard_spans(self.histories.starts)

    @cached_property
    def counted(self) -> Mask:
        """[events]: the positives that are within their user's daily caps."""

        def of_shard(span: slice) -> Mask:
            counted = np.ones(span.stop - span.start, bool)
            if self.histories.positive is not None:
                counted &= self.histories.positive[span]
            if self.hidden is not None:
                counted &= ~self.hidden[span]
            columns = self.histories.owners, self.histories.events, self.times
            counted[counted] = within_caps(self.recipe, *(x[span][counted] for x in columns))
            return counted

        return self.scratch.array(map(of_shard, self.spans))

    def is_capped(self, events: Indices | slice) -> Mask:
        """Which of some events are positives that do not count."""
        positive = self.histories.positive
        return ~self.counted[events] & (True if positive is None else positive[events])

    def hiding(self, events: Indices) -> "Log":
        """The same, but the events at these sorted positions do not count either."""

        def of_shard(span: slice) -> Mask:
            hidden = np.zeros(span.stop - span.start, bool)
            hidden[events[slice(*events.searchsorted([span.start, span.stop]))] - span.start] = True
            return hidden if self.hidden is None else hidden | self.hidden[span]

        return replace(self, hidden=self.scratch.array(map(of_shard, self.spans)))

    def shards(self, until: float = np.inf) -> Iterator[Indices]:
        """For each shard that has any, the positions of the counted events known at `until`."""
        for span in self.spans:
            chosen = self.counted[span] & (self.known_at(self.times[span]) <= until)
            if chosen.any():
                yield np.flatnonzero(chosen) + span.start

    @cached_property
    def events(self) -> CountedEvents:
        """Sorted once, so that any stretch of time is then a slice."""
        histories = self.histories
        # NumPy sorts complex numbers by their real part first, and so sorts pairs in place.
        keys = (self.known_at(self.times[events]) + 1j * events for events in self.shards())
        in_order = self.scratch.sorted(chain([np.empty(0, complex)], keys))

        def columns(part: np.ndarray) -> list[np.ndarray]:
            events, values = part.imag.astype(np.int64), np.ones((len(part), 1), bool)
            if self.actions is not None:
                values = np.hstack([values, self.actions[events]])
            return [histories.events[events], events, part.real.copy(), values]

        return CountedEvents(histories.items, *self.scratch.arrays(map(columns, parts(in_order))))

    @property
    def end(self) -> float:
        """When its last counted event was known. The log must have been read without strays."""
        return float(self.events.times[-1]) if len(self.events.times) else 0.0

    def known_at(self, times: np.ndarray) -> np.ndarray:
        """By when an event had surely happened. One with only a date is known at the day's end."""
        resolution = self.recipe.resolution
        return times + resolution if resolution else np.nextafter(times, np.inf)

    def as_times(self, times: np.ndarray) -> Times:
        """The inverse of `read_times`: floats as values of the type of the log's time column."""
        own = self.histories.times
        assert own
        if own.are_numbers:
            numbers = times / ((self.timing and self.timing.seconds_per_unit) or 1)
            is_whole = pa.types.is_integer(own.values.type)
            values = pa.array(numbers.round().astype(np.int64) if is_whole else numbers)
        else:
            values = pa.array((times * 1e6).round().astype(np.int64), pa.timestamp("us", own.zone))
        return Times("the cut-offs", pa.chunked_array([values]))

    def starts_session(self, events: Indices) -> Mask:
        """For some events of a shard. Without a clock, only equal times make a session."""
        is_first = np.diff(self.histories.owners[events], prepend=UNKNOWN) != 0
        is_first[1:] |= np.diff(self.times[events]) > (SESSION_PAUSE if self.has_clock else 0)
        return is_first


def are_clock_times(times: Times | None, timing: Timing | None) -> bool:
    """Whether the times tell hours and days, and not just an order."""
    return bool(times and (not times.are_numbers or (timing and timing.seconds_per_unit)))


def read_times(times: Times | None, count: int, timing: Timing | None, to: Scratch) -> np.ndarray:
    """As floats: seconds, or plain numbers without a clock. Without times, `count` zeros."""
    if times is None:
        return np.broadcast_to(0.0, count)
    return to.array(map(timing.read if timing else Times.floats, time_parts(times)))


def within_caps(recipe: Recipe, users: Indices, items: Indices, times: np.ndarray) -> Mask:
    """[events], sorted by user and time: whether each is within its user's daily caps.

    Only a user's first events of each day count, in all and with each item, so a bot weighs no more
    than a heavy user. Later events and other days play no part, so training and `refresh` agree.
    """
    user_days = number_user_days(users, times, recipe.day)
    allowed = positions_in_groups(user_days) < recipe.daily_events
    if recipe.daily_repeats is not None:
        allowed &= earlier_repeats(user_days, items) < recipe.daily_repeats
    return allowed


def number_user_days(users: Indices, times: np.ndarray, day: float) -> Indices:
    """[events]: a number that grows by one with each day of each user."""
    is_first = (np.diff(times // day, prepend=np.nan) != 0) | (np.diff(users, prepend=-1) != 0)
    return is_first.cumsum()


def earlier_repeats(groups: Indices, items: Indices) -> Indices:
    """[events]: how many earlier events of the same group have the same item."""
    keys = groups << 32 | items
    order, repeats = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    repeats[order] = positions_in_groups(keys[order])
    return repeats


def with_positives(
    histories: _Histories, settings: Mapping[str, Mapping[str, float]], scratch: Scratch
) -> _Histories:
    """Mark as positives the events to which `target_weights` gives a weight above 0."""
    if not settings:
        return histories
    weights = event_weights(histories, settings, scratch)
    return replace(histories, positive=scratch.array(part > 0 for part in parts(weights)))


def event_weights(
    histories: Histories, settings: Mapping[str, Mapping[str, float]], scratch: Scratch
) -> Floats:
    """[events]: the product of the weights that `target_weights` gives to each event's values."""
    extras = pa.table(histories.extras)

    def of_part(part: slice) -> Floats:
        weights = np.ones(part.stop - part.start, np.float32)
        for name, by_value in settings.items():
            column = extras[feature_column(extras.schema, name, "events")][part]
            values = feature_categories(pa.chunked_array([list(by_value)], "string"), name)
            codes = look_up(Vocabulary(values), feature_categories(column, name))
            weights *= np.array([1, *by_value.values()], np.float32)[codes]
        return weights

    return scratch.array(map(of_part, slices(len(histories.events))))
