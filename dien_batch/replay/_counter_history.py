"""The counters at every past refresh, from one pass over a log. Click training reads them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dien_batch._config import Recipe
from dien_batch.replay._counters import Reading, decay, decayed_sums
from dien_batch.replay._log import CountedEvents
from dien_batch.tables import Floats, Indices, Scratch, grouping_order, slices

_ROW_BITS = 36  # of a key, whose other bits hold an item


@dataclass(frozen=True)
class CounterHistory:
    """Answers what a refresh at any earlier watermark would have counted."""

    of_items: "_Snapshots"
    of_all: "_Snapshots"
    """The same events, as those of one item."""

    @classmethod
    def replay(
        cls, recipe: Recipe, events: CountedEvents, period: float, scratch: Scratch
    ) -> "CounterHistory":
        """The result is exact at each multiple of `period`, or at any time if that is 0."""
        as_one_item = events._replace(items=np.broadcast_to(0, len(events.items)))
        return cls(*(_Snapshots.take(recipe, x, period, scratch) for x in (events, as_one_item)))

    def read(self, items: Indices, watermarks: np.ndarray) -> Reading:
        """Both are [rows]: an item, and the time of the refresh whose counts the row gets."""
        counts, first, latest = self.of_items.at(items, watermarks)
        totals, _, _ = self.of_all.at(np.zeros_like(items), watermarks)
        return Reading(counts, totals, first, latest, watermarks)


@dataclass(frozen=True)
class _Snapshots:
    """An item's counts after its last event of each period. All but `first` are on disk."""

    recipe: Recipe
    counts: Floats
    """[snapshots, half-lives, 1 + actions]"""
    index: np.ndarray
    """[snapshots]: item + time * 1j, sorted. NumPy sorts complex numbers as (real, imaginary)."""
    keys: Indices
    """[snapshots]: in the order of `index`, item << _ROW_BITS | the snapshot's row of `counts`."""
    first: np.ndarray
    """[items]: the time of each one's first event."""

    @classmethod
    def take(
        cls, recipe: Recipe, events: CountedEvents, period: float, scratch: Scratch
    ) -> "_Snapshots":
        size, shape = events.item_ids.size, (len(recipe.half_lives) + 1, events.values.shape[1])
        running, latest = np.zeros((size, *shape), np.float32), np.full(size, -np.inf)
        first = np.full(size, np.inf)

        def of_parts() -> Iterator[list[np.ndarray]]:
            # No item is -1, so every search finds a snapshot at or before what it looks for.
            yield [np.array([-1]), np.zeros(1), np.zeros((1, *shape), np.float32)]
            for part in filter(lambda part: len(part.times), events.parts()):
                order = grouping_order(part.items)
                items, times = part.items[order], part.times[order]
                periods = np.ceil(times / period) if period else times
                is_last = (np.diff(items, append=-1) != 0) | (np.diff(periods, append=np.nan) != 0)
                items, times = items[is_last], times[is_last]
                counts, starts, _ = decayed_sums(recipe, part, items, times)
                counts += running[items] * decay(recipe, _ages(times, latest[items]))
                ends = np.flatnonzero(np.diff(items, append=-1))
                running[items[ends]], latest[items[ends]] = counts[ends], times[ends]
                np.minimum.at(first, items[ends], starts[ends])
                yield [items, times, counts]

        items, times, counts = scratch.arrays(of_parts())
        spans = slices(len(items))
        index = scratch.sorted(items[x] + 1j * times[x] for x in spans)
        keys = scratch.sorted(items[x] << _ROW_BITS | np.arange(x.start, x.stop) for x in spans)
        return cls(recipe, counts, index, keys, first)

    def at(self, items: Indices, watermarks: np.ndarray) -> tuple[Floats, np.ndarray, np.ndarray]:
        """The `counts`, `first` and `latest` of a `Reading`."""
        places = (self.index.searchsorted(items + 1j * watermarks, "right") - 1).clip(min=0)
        found = self.index[places]
        has_events = found.real == items
        latest = np.where(has_events, found.imag, -np.inf)
        counts = self.counts[self.keys[places] % 2**_ROW_BITS * has_events]
        first = np.where(has_events, self.first.take(items, mode="clip"), np.inf)
        return counts * decay(self.recipe, _ages(watermarks, latest)), first, latest


def _ages(times: np.ndarray, latest: np.ndarray) -> np.ndarray:
    """0 for an item without an earlier event, whose counts are 0 too."""
    return np.where(np.isfinite(latest), times - latest, 0)
