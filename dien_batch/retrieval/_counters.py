"""Decayed counters: each item's events, by action and half-life, as they stand at one time.

That time is the *watermark*. An event that is one half-life older than it counts a half. So
counters move on by one multiplication, those of different shards add up, and their size follows the
catalog and not the log. Training replays them with `_decayed_sums`, which a refresh uses too.

A log fills in out of order, and a sum cannot tell which events it has. So the share of each *open*
day, the latest event's and the seven before, is also kept apart. A refresh replaces it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dien_batch._config import Settings
from dien_batch.tables import (
    Floats,
    Histories,
    Indices,
    Vocabulary,
    group_starts,
    parts,
    positions_in_groups,
    readable,
    sample_places,
    slices,
    tally,
)

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_HALF_LIVES = (15 * _MINUTE, _HOUR, 6 * _HOUR, _DAY, 7 * _DAY)
_LEAST_CAP = 50
_FEW_STRAYS = 3
_OPEN_DAYS = 7
_FILE, _DAYS_FILE = "counters.arrow", "counters-by-day.arrow"


class CountedLog(NamedTuple):
    """The events that count."""

    item_ids: Vocabulary
    items: Indices
    times: np.ndarray
    """By when each had surely happened. It counts at a watermark that is no earlier."""
    values: np.ndarray
    """[events, 1 + actions]: true, and then whether it has each action."""

    def where(self, chosen: np.ndarray | slice) -> "CountedLog":
        return CountedLog(self.item_ids, *(each[chosen] for each in self[1:]))

    def parts(self) -> list["CountedLog"]:
        """A training log is on disk, and too long to work on at once."""
        return [self.where(part) for part in slices(len(self.times))]

    def end(self, period: float) -> float:
        """The latest time, but for strays: some far beyond the others, such as the year 2037, or a
        last two or three after a silence of a whole period.
        """
        some = self.times[sample_places(len(self.times))]
        middle, late = np.quantile(some, [0.5, 0.99], method="higher")
        limit = late + 10 * (late - middle) if late > middle else np.inf
        times = np.empty(0)
        for part in parts(self.times):
            times = np.sort(np.append(times, part[part <= limit]))[-1000 * _FEW_STRAYS :]
        return _before_strays(times, period, min(_FEW_STRAYS, len(times) // 1000))

    def end_after(self, watermark: float, period: float) -> float:
        """Likewise for a refresh. It may be stricter, since the next one counts what was real."""
        times = np.sort(np.append(self.times[self.times > watermark], watermark))
        return _before_strays(times, period, max(_FEW_STRAYS, len(times) // 100))


class Reading(NamedTuple):
    """The counters of some items. `totals` and `watermarks` may have one entry for them all."""

    counts: Floats
    """[items, half-lives, 1 + actions]. The last half-life is for ever."""
    totals: Floats
    """The same, summed over the whole catalog."""
    first: np.ndarray
    latest: np.ndarray
    """With `first`, the times of each item's events; infinite if it has none."""
    watermarks: np.ndarray


class Counting(Settings):
    """How a log is counted. Times are in seconds, or in plain numbers if the log has no clock."""

    half_lives: tuple[float, ...]
    tick: float
    """An event that was logged at t happened before t + tick. 0 for exact times."""
    period: float
    cap: int
    """Only a user's first so many events of each period count, so that no bot sets the trend."""

    @classmethod
    def fit(cls, times: np.ndarray, users: Indices, has_clock: bool) -> "Counting":
        """From events in order of user and time."""
        # Without a clock, the log is taken to be a month long.
        span = float(np.ptp(np.quantile(times, [0.01, 0.99]))) or 1
        second = 1 if has_clock else span / (30 * _DAY)
        ranks = _ranks_in_period(times, users, _DAY * second)
        busiest = np.maximum.reduceat(ranks, group_starts(users)) + 1
        return cls(
            half_lives=tuple(second * half_life for half_life in _HALF_LIVES),
            tick=_tick(times) if has_clock else 0,
            period=_DAY * second,
            cap=max(_LEAST_CAP, 2 * int(np.quantile(busiest, 0.99, method="lower"))),
        )

    def log(
        self,
        histories: Histories,
        times: np.ndarray,
        actions: np.ndarray | None = None,
        chosen: Indices | None = None,
    ) -> CountedLog:
        """Of the `chosen` events, from the times [events] and actions [events, actions] of all."""
        kept = np.arange(len(times)) if chosen is None else chosen
        kept = kept[_ranks_in_period(times[kept], histories.owners[kept], self.period) < self.cap]
        values = np.ones((len(kept), 1), bool)
        if actions is not None:
            values = np.hstack([values, actions[kept]])
        known_at = times[kept] + self.tick if self.tick else np.nextafter(times[kept], np.inf)
        return CountedLog(histories.items, histories.events[kept], known_at, values)

    def replay(self, log: CountedLog, items: Indices, watermarks: np.ndarray) -> Reading:
        """Each item's counters, as a refresh at its own watermark would have left them."""
        counts, first, latest = self._decayed_sums(log.parts(), items, watermarks)
        as_one_item = log._replace(items=np.broadcast_to(0, len(log.items)))
        totals, _, _ = self._decayed_sums(as_one_item.parts(), np.zeros_like(items), watermarks)
        return Reading(counts, totals, first, latest, watermarks)

    def days(self, times: np.ndarray | float) -> np.ndarray:
        """The number of the period in which each time of a `CountedLog` was logged."""
        return np.floor_divide(times - self.tick, self.period)

    def decay(self, ages: np.ndarray | float) -> Floats:
        """[..., half-lives, 1]: what is left of a count after so long."""
        rates = np.append(1 / np.array(self.half_lives), 0)
        return np.exp2(-np.multiply.outer(ages, rates)).astype(np.float32)[..., None]

    def _decayed_sums(
        self, log: Iterable[CountedLog], items: Indices, watermarks: np.ndarray
    ) -> tuple[Floats, np.ndarray, np.ndarray]:
        """The `counts`, `first` and `latest` of a `Reading`, from the parts of a log.

        A *stop* is a distinct pair of an item and a watermark. Each event is added to the next stop
        of its item, and each stop then to those after it.
        """
        grid, slots = np.unique(watermarks, return_inverse=True)
        stops, places = np.unique(items * (len(grid) + 1) + slots, return_inverse=True)
        stop_items, stop_times = stops // (len(grid) + 1), grid[stops % (len(grid) + 1)]
        sums = None
        first, latest = np.full(len(stops), np.inf), np.full(len(stops), -np.inf)
        for _, own, times, values in log:
            if sums is None:
                sums = np.zeros((len(self.half_lives) + 1, values.shape[1], len(stops)))
            following = np.searchsorted(stops, own * (len(grid) + 1) + grid.searchsorted(times))
            events = np.flatnonzero(np.append(stop_items, -1)[following] == own)
            following, times = following[events], times[events]
            left = self.decay(stop_times[following] - times)[..., 0].astype(np.float64)
            for action, has_it in enumerate(values[events].T):
                for half_life, weights in enumerate(left[has_it].T):
                    np.add.at(sums[half_life, action], following[has_it], weights)
            np.minimum.at(first, following, times)
            np.maximum.at(latest, following, times)
        assert sums is not None
        counts = sums.transpose(2, 0, 1).astype(np.float32, order="C")

        # A running sum by doubling: each pass adds what a stop has to the one `reach` later.
        reach = 1
        while len(earlier := np.flatnonzero(stop_items[:-reach] == stop_items[reach:])):
            later = earlier + reach
            counts[later] += counts[earlier] * self.decay(stop_times[later] - stop_times[earlier])
            first[later] = np.minimum(first[later], first[earlier])
            latest[later] = np.maximum(latest[later], latest[earlier])
            reach *= 2
        return counts[places], first[places], latest[places]


@dataclass(frozen=True)
class Counters:
    """The counters of every item that has an event, whether or not the network knows it."""

    counting: Counting
    watermark: float
    items: Vocabulary
    counts: Floats
    first: np.ndarray
    latest: np.ndarray
    """With `counts` and `first`, as in a `Reading`, for each of `items.ids`."""
    days: Mapping[float, "Counters"] = field(default_factory=dict)
    """Those of each open day that has an event, by its number."""

    @classmethod
    def count(cls, counting: Counting, log: CountedLog, watermark: float) -> "Counters":
        """Of the events up to the watermark."""

        def of(events: Callable[[], Iterable[CountedLog]]) -> Counters:
            items = np.flatnonzero(tally((part.items for part in events()), log.item_ids.size))
            sums = counting._decayed_sums(events(), items, np.full(len(items), watermark))
            return cls(counting, watermark, Vocabulary(log.item_ids.decode(items)), *sums)

        def since(time: float) -> Iterator[CountedLog]:
            return (x.where((x.times >= time) & (x.times <= watermark)) for x in log.parts())

        def of_day(day: float) -> Iterator[CountedLog]:
            return (x.where(counting.days(x.times) == day) for x in since(total.open_since))

        total = of(partial(since, -np.inf))
        days = {day for x in since(total.open_since) for day in np.unique(counting.days(x.times))}
        return replace(total, days={day: of(partial(of_day, day)) for day in sorted(days)})

    def refreshed(self, log: CountedLog, watermark: float) -> "Counters":
        """At a later watermark. An open day is counted anew, unless the log has less of it."""
        is_new, days = log.times > self.last_counted, self.counting.days(log.times)
        repeated = np.unique(days[~is_new & (log.times >= self.open_since)], return_counts=True)
        counted = {day: counters.events for day, counters in self.days.items()}
        whole = [day for day, size in zip(*repeated, strict=True) if size >= counted.get(day, 0)]
        added = Counters.count(self.counting, log.where(is_new | np.isin(days, whole)), watermark)
        return self._without(whole) + added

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
        """The latest event's time. A log that lagged may yet bring more before the watermark."""
        return float(self.latest.max(initial=-np.inf))

    @property
    def open_since(self) -> float:
        """The start of the first open day, among the times of a `CountedLog`."""
        if len(self.latest) == 0:
            return -np.inf
        day = self.counting.days(self.last_counted) - _OPEN_DAYS
        return float(day * self.counting.period + self.counting.tick)

    def __add__(self, other: "Counters") -> "Counters":
        """Of two sets of events, at the later of their watermarks."""
        watermark = max(self.watermark, other.watermark)
        added = other.items.ids.filter(self.items.encode(other.items.ids) == 0)
        items = Vocabulary(pa.concat_arrays([self.items.ids, added])) if len(added) else self.items
        counts = np.zeros((len(items.ids), *self.counts.shape[1:]), np.float32)
        first, latest = np.full(len(counts), np.inf), np.full(len(counts), -np.inf)
        own, others = np.arange(len(self.counts)), items.encode(other.items.ids) - 1
        for part, places in [(self, own), (other, others)]:
            counts[places] += part.counts * self.counting.decay(watermark - part.watermark)
            first[places] = np.minimum(first[places], part.first)
            latest[places] = np.maximum(latest[places], part.latest)
        total = Counters(self.counting, watermark, items, counts, first, latest)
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
    def from_files(cls, files: Mapping[str, bytes]) -> "Counters | None":
        if _FILE not in files:
            return None
        (total,) = _from_arrow(files[_FILE])
        days = _from_arrow(files[_DAYS_FILE]) if _DAYS_FILE in files else []
        return replace(total, days={float(x.counting.days(x.last_counted)): x for x in days})


def _to_arrow(parts: Iterable[Counters], total: Counters) -> pa.Buffer:
    """An uncompressed Arrow file, which can be used where it is mapped. A batch for each part."""
    sizes = total.counts.shape[:0:-1]
    schema = pa.schema(
        {
            "id": readable(total.items.ids).type,
            "first": pa.float64(),
            "latest": pa.float64(),
            "counts": reduce(pa.list_, sizes, pa.float32()),
        },
        {"counting": total.counting.model_dump_json(), "watermark": json.dumps(total.watermark)},
    )
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), schema) as writer:
        for part in parts:
            counts = part.counts * total.counting.decay(total.watermark - part.watermark)
            lists = reduce(pa.FixedSizeListArray.from_arrays, sizes, pa.array(counts.ravel()))
            columns = [part.items.ids, part.first, part.latest, lists]
            writer.write(pa.record_batch(columns, schema=schema))
    return sink.getvalue()


def _from_arrow(data: bytes) -> list[Counters]:
    file = pa.ipc.open_file(data)
    metadata, lists = file.schema.metadata, file.schema.field("counts").type
    shape = -1, lists.list_size, lists.value_type.list_size
    return [
        Counters(
            Counting.model_validate_json(metadata[b"counting"]),
            json.loads(metadata[b"watermark"]),
            Vocabulary(batch["id"].cast(pa.large_binary())),
            batch["counts"].flatten().flatten().to_numpy().reshape(shape),
            batch["first"].to_numpy(),
            batch["latest"].to_numpy(),
        )
        for batch in map(file.get_batch, range(file.num_record_batches))
    ]


def _before_strays(times: np.ndarray, silence: float, most: int) -> float:
    """The last of the sorted times, but for at most so many that follow a silence."""
    tail = times[-most - 1 :]
    return float(tail[np.append(np.diff(tail) > silence, True).argmax()])


def _ranks_in_period(times: np.ndarray, users: Indices, period: float) -> Indices:
    """How many of the same user's events came before each one in its period."""
    is_first = (np.diff(times // period, prepend=np.nan) != 0) | (np.diff(users, prepend=-1) != 0)
    return positions_in_groups(is_first.cumsum())


def _tick(times: np.ndarray) -> float:
    """The coarsest unit that nearly all times are whole in. Summer time gives days two starts."""
    some = times[:: len(times) // 10_000 + 1]
    for tick in (_DAY, _HOUR, _MINUTE, 1):
        _, counts = np.unique(some % tick, return_counts=True)
        if np.sort(counts)[-2 if tick == _DAY else -1 :].sum() >= 0.99 * len(some):
            return tick
    return 0
