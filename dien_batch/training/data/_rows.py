"""The events and the samples as the rows that a model reads."""

from dataclasses import replace

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation import period_starts
from dien_batch.replay import Log, read_times
from dien_batch.tables import (
    NO_AS_OF,
    Encoders,
    Indices,
    KeyedTable,
    Rows,
    Scratch,
    Shard,
    ShardedHistories,
    Times,
    encode_profiles,
    encode_rows,
    parts,
    slices,
    time_parts,
    where,
)
from dien_batch.training.data._samples import Samples


def encode_events(log: Log, encoders: Encoders) -> dict[str, np.ndarray]:
    """`Encoders.encode_events`, a shard at a time. The log is indexed by the catalog."""
    histories, events = log.histories, {"item": log.histories.events}
    if encoders.spec.timing and histories.times:
        events["time"] = log.times
    names: dict[str, None] = {}
    assert isinstance(histories, ShardedHistories)

    def others(shard: Shard) -> list[np.ndarray]:
        own = {x: y for x, y in encoders.encode_events(shard.own).items() if x not in events}
        names.update(dict.fromkeys(own))
        return list(own.values())

    arrays = histories.scratch.arrays(map(others, histories.shards()))
    return events | dict(zip(names, arrays, strict=True))


def exact_rows(
    log: Log,
    samples: Samples,
    encoders: Encoders,
    events: dict[str, np.ndarray],
    user_table: KeyedTable | None,
    keeps_unknown_items: bool,
) -> tuple[Rows, Indices]:
    """Each sample with its history up to its own time, and the profiles of all users."""
    histories, scratch, timing = log.histories, log.scratch, encoders.spec.timing
    user_ids, user_places = histories.users.extended(samples.user_ids.ids)
    item_ids, item_places = histories.items.extended(samples.item_ids.ids)
    profiles = encode_profiles(encoders.profile, user_table, user_ids)

    # An event log's samples are its events, so they share those columns.
    users, items = histories.owners, histories.events
    if samples.labels is not None:
        users = scratch.array(user_places[part - 1] for part in parts(samples.users))
        items = scratch.array(item_places[part - 1] for part in parts(samples.items))
    if not keeps_unknown_items:
        items = scratch.array(part * (part < encoders.items.size) for part in parts(items))
    moments = None
    if timing and samples.times is None:
        moments = np.broadcast_to(NO_AS_OF, len(users))
    elif timing and samples.times:
        is_of_events = samples.labels is None
        moments = events["time"] if is_of_events else read_times(samples.times, 0, timing, scratch)
    context = np.empty((len(users), 0), np.int64)
    if encoders.context and samples.context:
        tables = (samples.context[part] for part in slices(len(users)))
        context = scratch.array(encode_rows(encoders.context, x, "samples") for x in tables)
    rows = Rows(
        events=events,
        users=users,
        ends=samples.ends,
        lengths=scratch.array(
            np.minimum(x, encoders.spec.max_history) for x in parts(samples.earlier)
        ),
        items=items,
        profile=scratch.array(profiles[part] for part in parts(users)),
        context=context,
        as_of=moments,
        item_ids=item_ids,
    )
    return rows, profiles


def events_before(histories: ShardedHistories, samples: Samples, chosen: Indices) -> Indices:
    """The positions of the events before all of the chosen impressions."""
    if samples.labels is None:
        return np.empty(0, np.int64)
    ends = histories.starts[1:]
    if samples.times:
        first = samples.times.take(chosen[[samples.seconds[chosen].argmin()]])
        ends = histories.ends_before(np.arange(histories.users.size), first)
    masks = (np.arange(x.start, x.stop) < ends[histories.owners[x]] for x in histories.spans)
    return histories.scratch.array(where(masks))


def scheduled_rows(log: Log, samples: Samples, exact: Rows, max_history: int) -> Rows:
    """Impressions, each with the history that a job at the start of its period saw."""
    histories, period = log.histories, log.recipe.scored_every
    if not (period and samples.times) or samples.labels is None:
        return exact

    def columns(part: slice, times: Times) -> list[np.ndarray]:
        starts = period_starts(times, period, log.timing)
        ends = histories.ends_before(histories.known_users(exact.users[part]), starts)
        lengths = np.minimum(samples.earlier[part] - (samples.ends[part] - ends), max_history)
        return [ends, lengths, read_times(starts, 0, log.timing, Scratch())]

    ends, lengths, moments = log.scratch.arrays(
        map(columns, slices(len(exact)), time_parts(samples.times))
    )
    if not lengths.any():
        raise DienError(
            "No sample's user has an event before the start of its period, so a job would know "
            "nothing of anybody. Give a shorter --scored-every, such as 1h, or 0 for exact."
        )
    return replace(
        exact, ends=ends, lengths=lengths, as_of=None if exact.as_of is None else moments
    )
