"""When jobs run, and their queries: a user, an as-of time, and the items that came next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from dien_batch.replay import Log
from dien_batch.retrieval import ItemStatistics, Pairs
from dien_batch.tables import Floats, Indices, Times, Timing, expand_groups, group_starts


@dataclass(frozen=True)
class Queries:
    """Each is one list to be made. The first four arrays are [queries]."""

    users: Indices
    ends: Indices
    """The position among the log's events at which the user's history ends."""
    as_of: np.ndarray
    """The time that the list is for, or NO_AS_OF."""
    cut_offs: np.ndarray
    """When the counts that the list is made from were last refreshed."""
    targets: Pairs
    """Each query's distinct items."""
    weights: np.ndarray
    """[targets]: how much each counts in training."""

    @classmethod
    def at_cut_offs(
        cls,
        log: Log,
        cut_offs: np.ndarray,
        period: float,
        until: float = np.inf,
        choose: Callable[[Indices], Indices] = lambda users: users,
        weights: Floats | None = None,
    ) -> "Queries":
        """At each cut-off, for the users with a history who have an event in the next `period`.

        Args:
            choose: from those users, the ones who get a query.
            weights: [events]: how much each counts as a target.
        """
        histories, parts = log.histories, [np.empty(0, np.int64)]
        for cut_off in cut_offs:
            users = active_users(log, cut_off, min(cut_off + period, until))
            parts.append(choose(users[log.times[histories.starts[users]] < cut_off]))
        users, times = np.concatenate(parts), np.repeat(cut_offs, list(map(len, parts[1:])))
        ends = histories.ends_before(users, log.as_times(times)) if len(users) else users
        firsts = histories.first_from(users, log.times, times)
        stops = histories.first_from(users, log.times, np.minimum(times + period, until))
        queries = cls(users, ends, times, times, *_targets(log, firsts, stops, weights))
        return queries[ends > histories.starts[users]]

    @classmethod
    def of_next_events(
        cls, log: Log, events: Indices, refreshes: int, weights: Floats | None = None
    ) -> "Queries":
        """For the basket of each of these events, at its own time, if its user has a history."""
        histories = log.histories
        baskets = np.unique(histories.baskets[events])
        ends, stops = histories.basket_starts[baskets], histories.basket_starts[baskets + 1]
        users, times = histories.owners[ends], log.times[ends]
        cut_offs = refresh_times(times, log.recipe.day, refreshes)
        cut_offs = cut_offs if histories.times else np.full(len(times), log.end)
        queries = cls(users, ends, times, cut_offs, *_targets(log, ends, stops, weights))
        return queries[(ends > histories.starts[users]) & (queries.sizes > 0)]

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: np.ndarray) -> "Queries":
        """By a mask, or by the queries' numbers."""
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        rows, steps = expand_groups(self.sizes[chosen])
        taken = self.targets.rows.searchsorted(chosen)[rows] + steps
        own = self.users[chosen], self.ends[chosen], self.as_of[chosen], self.cut_offs[chosen]
        return Queries(*own, Pairs(rows, self.targets.items[taken]), self.weights[taken])

    @cached_property
    def sizes(self) -> Indices:
        """[queries]: how many targets each has."""
        return np.bincount(self.targets.rows, minlength=len(self))

    def without_seen(self, log: Log) -> "Queries":
        """Drop the targets that are in their user's history. A query may then have none."""
        rows, items = self.targets
        is_new = ~log.histories.has_seen(self.users[rows], items, self.ends[rows])
        return replace(self, targets=self.targets.where(is_new), weights=self.weights[is_new])

    def replay(
        self, statistics: ItemStatistics, log: Log
    ) -> Iterator[tuple[ItemStatistics, Indices]]:
        """In time order: the statistics refreshed up to each cut-off, and its queries' numbers."""
        parts = split_by(self.cut_offs) if len(self) else []
        cut_offs = (self.cut_offs[rows[0]] for rows in parts)
        return zip(statistics.replay(log, cut_offs), parts, strict=True)

    @staticmethod
    def concat(parts: Sequence["Queries"]) -> "Queries":
        def join(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts])

        items = np.concatenate([part.targets.items for part in parts])
        targets = Pairs(expand_groups(join("sizes"))[0], items)
        own = join("users"), join("ends"), join("as_of"), join("cut_offs")
        return Queries(*own, targets, join("weights"))


def active_users(log: Log, start: float, stop: float) -> Indices:
    """The users who have a counted event from `start` up to `stop`."""
    events = log.events
    within = slice(*events.times.searchsorted(log.known_at(np.array([start, stop]))))
    return np.unique(log.histories.owners[events.positions[within]])


def unit_in_seconds(times: Times, timing: Timing | None) -> float | None:
    """The unit of `times.floats()`. None if the times only give an order, as positions do."""
    unit = timing.seconds_per_unit if timing else None
    return unit if times.are_numbers else 1


def period_starts(times: Times, period: float, timing: Timing | None) -> Times:
    """Round times down to their period. Periods count from 1970, in UTC if the times have a zone.

    The period is in seconds, or a plain number if the times only give an order.
    """
    if times.are_numbers:
        values, length = times.values.to_numpy(), period / (unit_in_seconds(times, timing) or 1)
        length = max(round(length), 1) if values.dtype.kind == "i" else length
        return Times(times.name, pa.chunked_array([values // length * length]))
    seconds = (times.floats() // period * period).astype(np.int64)
    return Times(times.name, pa.chunked_array([seconds], pa.timestamp("s", times.zone)))


def refresh_times(times: np.ndarray, day: float, most: int) -> np.ndarray:
    """For rows that are each scored at their own time: when their counts were last refreshed.

    That is on the hour, or less often if it would take over `most` refreshes.
    """
    hours = times // (day / 24) * (day / 24)
    if len(grid := np.unique(hours)) > most:
        grid = np.unique(np.quantile(hours, np.arange(most) / most, method="lower"))
    return grid[grid.searchsorted(hours, "right") - 1].clip(min=times.min(initial=np.inf))


def split_by(keys: np.ndarray) -> list[Indices]:
    """The rows of each distinct key, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def joined_lists(parts: Iterable[tuple[Indices, Pairs]]) -> Pairs:
    """Join the lists of several parts. Each part is some queries' numbers, and lists for those."""
    return Pairs.merge([Pairs(rows[lists.rows], lists.items) for rows, lists in parts])


def _targets(
    log: Log, firsts: Indices, stops: Indices, weights: Floats | None
) -> tuple[Pairs, np.ndarray]:
    """The items of each row's positives from `firsts` up to `stops`, and their largest weights."""
    histories, (rows, steps) = log.histories, expand_groups(stops - firsts)
    events = firsts[rows] + steps
    if histories.positive is not None:
        rows, events = (each[histories.positive[events]] for each in (rows, events))
    keys = rows * histories.items.size + histories.events[events]
    weights = np.ones(len(events), np.float32) if weights is None else weights[events]
    order = np.lexsort((-weights, keys))
    best = order[group_starts(keys[order])]
    return Pairs(rows[best], histories.events[events[best]]), weights[best]
