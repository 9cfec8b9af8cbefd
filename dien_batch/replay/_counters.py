"""Decayed counters: each item's events, by action and half-life, as they stand at one time.

That time is the *watermark*. An event that is one half-life older than it counts a half. So
counters advance by one multiplication, those of different events add up, and their size follows the
catalog and not the log.

Events reach a log late, labels change, and a sum cannot tell which events it holds. So the counts
of each *open* day, the latest event's and the seven before it, are also kept apart, and a refresh
recounts those days. No event counts twice. Earlier days are closed until the next training.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._config import Recipe
from dien_batch.replay._log import CountedEvents
from dien_batch.tables import Floats, Indices, Vocabulary, parts, readable, tally

_OPEN_DAYS = 7
_FILE, _DAYS_FILE = "counters.arrow", "counters-by-day.arrow"


class Reading(NamedTuple):
    """The counters of some items. `totals` and `watermarks` may have one entry for them all."""

    counts: Floats
    """[items, half-lives, 1 + actions]. The last half-life is infinite."""
    totals: Floats
    """The same, summed over the whole catalog."""
    first: np.ndarray
    latest: np.ndarray
    """[items], like `first`: the time of an item's first and latest event, or infinite if none."""
    watermarks: np.ndarray


@dataclass(frozen=True)
class Counters:
    """The counters of every item that has an event, whether or not the network knows it."""

    recipe: Recipe
    watermark: float
    items: Vocabulary
    counts: Floats
    first: np.ndarray
    latest: np.ndarray
    """`counts`, `first` and `latest` are as in a `Reading`, with a row for each of `items.ids`."""
    days: Mapping[float, "Counters"] = field(default_factory=dict)
    """The counters of each open day that has an event, by the day's number."""

    @classmethod
    def count(cls, recipe: Recipe, events: CountedEvents, watermark: float) -> "Counters":
        """Of the events that are known at the watermark."""

        def of(some: CountedEvents) -> Counters:
            items = np.flatnonzero(tally(parts(some.items), some.item_ids.size))
            sums = decayed_sums(recipe, some, items, np.full(len(items), watermark))
            return cls(recipe, watermark, Vocabulary(some.item_ids.decode(items)), *sums)

        events = events.between(-np.inf, watermark)
        total, days = of(events), {}
        for day, own in _by_day(recipe, events.between(total.last_closed, watermark)):
            days[day] = total if len(own.times) == len(events.times) else of(own)
        return replace(total, days=days)

    def advanced(self, events: CountedEvents, watermark: float) -> "Counters":
        """At a later watermark. An open day is recounted, unless `events` hold only part of it."""
        repeated = _by_day(self.recipe, events.between(self.last_closed, self.last_counted))
        counted = {day: counters.events for day, counters in self.days.items()}
        whole = {day: own for day, own in repeated if len(own.times) >= counted.get(day, 0)}
        added = [*whole.values(), events.between(self.last_counted, watermark)]
        counters = (Counters.count(self.recipe, each, watermark) for each in added)
        return sum(counters, self._without(list(whole)))

    def _without(self, days: list[float]) -> "Counters":
        kept = {day: counters for day, counters in self.days.items() if day not in days}
        if len(kept) == len(self.days):
            return self
        gone = reduce(Counters.__add__, (self.days[day] for day in days if day in self.days))
        rest = self + replace(gone, counts=-gone.counts)
        return replace(rest, counts=rest.counts.clip(min=0), days=kept)

    @property
    def events(self) -> int:
        return int(self.counts[:, -1, 0].sum(dtype=np.float64))

    @property
    def last_counted(self) -> float:
        """The latest event's time. It is before the watermark if the log lagged."""
        return float(self.latest.max(initial=-np.inf))

    @property
    def open_since(self) -> float:
        """The start of the first open day, among the times of `CountedEvents`."""
        if len(self.latest) == 0:
            return -np.inf
        return _day_start(self.recipe, _day_number(self.recipe, self.last_counted) - _OPEN_DAYS)

    @property
    def last_closed(self) -> float:
        """The latest time before the open days."""
        return float(np.nextafter(self.open_since, -np.inf))

    def __add__(self, other: "Counters") -> "Counters":
        """Of two sets of events, at the later of their watermarks."""
        watermark = max(self.watermark, other.watermark)
        added = other.items.ids.filter(self.items.encode(other.items.ids) == 0)
        items = Vocabulary(pa.concat_arrays([self.items.ids, added])) if len(added) else self.items
        counts = np.zeros((len(items.ids), *self.counts.shape[1:]), np.float32)
        first, latest = np.full(len(counts), np.inf), np.full(len(counts), -np.inf)
        own, others = np.arange(len(self.counts)), items.encode(other.items.ids) - 1
        for part, places in [(self, own), (other, others)]:
            counts[places] += part.counts * decay(self.recipe, watermark - part.watermark)
            first[places] = np.minimum(first[places], part.first)
            latest[places] = np.maximum(latest[places], part.latest)
        total = Counters(self.recipe, watermark, items, counts, first, latest)
        days, since = dict(self.days), total.open_since
        days |= {day: days[day] + x if day in days else x for day, x in other.days.items()}
        return replace(total, days={day: x for day, x in days.items() if x.last_counted >= since})

    def read(self, ids: pa.Array) -> Reading:
        places = self.items.encode(ids) - 1
        known = np.flatnonzero(places >= 0)
        counts = np.zeros((len(ids), *self.counts.shape[1:]), np.float32)
        first, latest = np.full(len(ids), np.inf), np.full(len(ids), -np.inf)
        for values, own in [(counts, self.counts), (first, self.first), (latest, self.latest)]:
            values[known] = own[places[known]]
        return Reading(counts, self._totals, first, latest, np.array([self.watermark]))

    @cached_property
    def _totals(self) -> Floats:
        return self.counts.sum(axis=0, dtype=np.float64, keepdims=True).astype(np.float32)

    def to_files(self) -> dict[str, pa.Buffer]:
        return {_FILE: _to_arrow([self], self), _DAYS_FILE: _to_arrow(self.days.values(), self)}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], recipe: Recipe) -> "Counters | None":
        if _FILE not in files:
            return None
        (total,) = _from_arrow(files[_FILE], recipe)
        days = _from_arrow(files[_DAYS_FILE], recipe) if _DAYS_FILE in files else []
        return replace(total, days={float(_day_number(recipe, x.last_counted)): x for x in days})


def decayed_sums(
    recipe: Recipe, log: CountedEvents, items: Indices, watermarks: np.ndarray
) -> tuple[Floats, np.ndarray, np.ndarray]:
    """The `counts`, `first` and `latest` of a `Reading`, for each item at its own watermark.

    A *stop* is a distinct pair of an item and a watermark. Each event is added to the next stop
    of its item, and each stop then to that item's later stops.
    """
    grid, slots = np.unique(watermarks, return_inverse=True)
    stride = len(grid) + 1  # a stop's key is item * stride + its watermark's place in the grid
    stops, places = np.unique(items * stride + slots, return_inverse=True)
    stop_items, stop_times = stops // stride, grid[stops % stride]
    sums = np.zeros((len(recipe.half_lives) + 1, log.values.shape[1], len(stops)))
    first, latest = np.full(len(stops), np.inf), np.full(len(stops), -np.inf)
    for part in log.parts():
        following = stops.searchsorted(part.items * stride + grid.searchsorted(part.times))
        events = np.flatnonzero(np.append(stop_items, -1)[following] == part.items)
        following, times = following[events], part.times[events]
        left = decay(recipe, stop_times[following] - times)[..., 0].astype(np.float64)
        for action, has_it in enumerate(part.values[events].T):
            for half_life, weights in enumerate(left[has_it].T):
                np.add.at(sums[half_life, action], following[has_it], weights)
        np.minimum.at(first, following, times)
        np.maximum.at(latest, following, times)
    counts = sums.transpose(2, 0, 1).astype(np.float32, order="C")

    # A running sum by doubling: each pass adds what a stop has to the one `reach` later.
    reach = 1
    while len(earlier := np.flatnonzero(stop_items[:-reach] == stop_items[reach:])):
        later = earlier + reach
        counts[later] += counts[earlier] * decay(recipe, stop_times[later] - stop_times[earlier])
        first[later] = np.minimum(first[later], first[earlier])
        latest[later] = np.maximum(latest[later], latest[earlier])
        reach *= 2
    return counts[places], first[places], latest[places]


def decay(recipe: Recipe, ages: np.ndarray | float) -> Floats:
    """[..., half-lives, 1]: what is left of a count at each age, 2 ** (-age / half-life)."""
    rates = np.append(1 / np.array(recipe.half_lives), 0)
    return np.exp2(-np.multiply.outer(ages, rates)).astype(np.float32)[..., None]


def _day_number(recipe: Recipe, times: np.ndarray | float) -> np.ndarray:
    """The number of the day on which each time of `CountedEvents` was logged."""
    return np.floor_divide(times - recipe.resolution, recipe.day)


def _by_day(recipe: Recipe, events: CountedEvents) -> Iterator[tuple[float, CountedEvents]]:
    """The number of each day that has an event, and its events. Nothing is copied."""
    while len(events.times):
        day = float(_day_number(recipe, events.times[0]))
        stop = max(events.times.searchsorted(_day_start(recipe, day + 1)), 1)
        yield day, events.where(slice(stop))
        events = events.where(slice(stop, None))


def _day_start(recipe: Recipe, day: np.ndarray | float) -> float:
    return float(day * recipe.day + recipe.resolution)


def _to_arrow(batches: Iterable[Counters], total: Counters) -> pa.Buffer:
    """An uncompressed Arrow file, which can be used where it is mapped. A batch for each part."""
    sizes = total.counts.shape[:0:-1]
    schema = pa.schema(
        {
            "id": readable(total.items.ids).type,
            "first": pa.float64(),
            "latest": pa.float64(),
            "counts": reduce(pa.list_, sizes, pa.float32()),
        },
        {
            "counting": total.recipe.model_dump_json(include={"half_lives"}),
            "watermark": json.dumps(total.watermark),
        },
    )
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema) as writer:
        for part in batches:
            counts = part.counts * decay(total.recipe, total.watermark - part.watermark)
            lists = reduce(pa.FixedSizeListArray.from_arrays, sizes, pa.array(counts.ravel()))
            columns = [part.items.ids, part.first, part.latest, lists]
            writer.write(pa.record_batch(columns, schema=schema))
    return sink.getvalue()


def _from_arrow(data: bytes, recipe: Recipe) -> list[Counters]:
    file = pa.ipc.open_file(data)
    metadata, lists = file.schema.metadata, file.schema.field("counts").type
    shape = -1, lists.list_size, lists.value_type.list_size
    return [
        Counters(
            recipe,
            json.loads(metadata[b"watermark"]),
            Vocabulary(batch["id"].cast(pa.large_binary())),
            batch["counts"].flatten().flatten().to_numpy().reshape(shape),
            batch["first"].to_numpy(),
            batch["latest"].to_numpy(),
        )
        for batch in map(file.get_batch, range(file.num_record_batches))
    ]
