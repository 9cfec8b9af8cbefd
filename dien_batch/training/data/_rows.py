"""Encoding the events and the samples as the `Rows` that a model reads."""

from dataclasses import replace

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation import period_starts
from dien_batch.replay import Log, read_times
from dien_batch.tables import (
    NO_AS_OF,
    Arrays,
    Encoders,
    Indices,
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
)
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import Samples


def encode_events(histories: ShardedHistories, times: np.ndarray, encoders: Encoders) -> Arrays:
    """`Encoders.encode_events`, a shard at a time. The items and `times` are on disk already."""
    events, names = {"item": histories.events}, list[str]()
    if encoders.spec.timing and histories.times:
        events["time"] = times

    def other_columns(shard: Shard) -> list[np.ndarray]:
        encoded = encoders.encode_events(shard.own)
        names[:] = [name for name in encoded if name not in events]
        return [encoded[name] for name in names]

    arrays = histories.scratch.arrays(map(other_columns, histories.shards()))
    return events | dict(zip(names, arrays, strict=True))


def exact_rows(
    tables: Tables, encoders: Encoders, events: Arrays, keeps_unknown_items: bool
) -> tuple[Rows, Indices]:
    """Each sample with its history up to its own time, and the profiles [users, fields]."""
    histories, samples, scratch = tables.histories, tables.samples, tables.histories.scratch
    user_ids, user_places = histories.users.extended(samples.user_ids.ids)
    item_ids, item_places = histories.items.extended(samples.item_ids.ids)
    profiles = encode_profiles(encoders.profile, tables.users, user_ids)

    # An event log's samples are its events, so they share those columns.
    users, items, as_of = histories.owners, histories.events, events.get("time")
    if samples.labels is not None:
        users = scratch.array(user_places[part - 1] for part in parts(samples.users))
        items = scratch.array(item_places[part - 1] for part in parts(samples.items))
    if not keeps_unknown_items:
        items = scratch.array(part * (part < encoders.items.size) for part in parts(items))
    if encoders.spec.timing and samples.times is None:
        as_of = np.broadcast_to(NO_AS_OF, len(users))
    elif encoders.spec.timing and samples.labels is not None:
        as_of = read_times(samples.times, 0, encoders.spec.timing, scratch)
    context = np.empty((len(users), 0), np.int64)
    if encoders.context and samples.context:
        columns = (samples.context[part] for part in slices(len(users)))
        context = scratch.array(encode_rows(encoders.context, x, "samples") for x in columns)
    lengths = scratch.array(x.clip(max=encoders.spec.max_history) for x in parts(samples.earlier))
    profile = scratch.array(profiles[part] for part in parts(users))
    rows = Rows(events, users, samples.ends, lengths, items, profile, context, as_of)
    return replace(rows, item_ids=item_ids), profiles


def scheduled_rows(log: Log, samples: Samples, exact: Rows, max_history: int) -> Rows:
    """Give each impression the history that a job at the start of its period would have seen."""
    histories, period = log.histories, log.recipe.scored_every
    if not (period and samples.times) or samples.labels is None:
        return exact

    def columns(part: slice, times: Times) -> list[np.ndarray]:
        starts = period_starts(times, period, log.timing)
        ends = histories.ends_before(histories.known_users(exact.users[part]), starts)
        lengths = np.minimum(samples.earlier[part] - (samples.ends[part] - ends), max_history)
        return [ends, lengths, read_times(starts, 0, log.timing, Scratch())]

    in_parts = map(columns, slices(len(exact)), time_parts(samples.times))
    ends, lengths, as_of = log.scratch.arrays(in_parts)
    if not lengths.any():
        raise DienError(
            "No sample's user has an event before the start of its period, so a job would know "
            "nothing of anybody. Give a shorter --scored-every, such as 1h, or 0 for exact."
        )
    return replace(exact, ends=ends, lengths=lengths, as_of=None if exact.as_of is None else as_of)
