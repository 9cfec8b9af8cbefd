"""Detects histories that were padded to one length, whose filler would hide the real events."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._groups import expand_groups, starts_a_group
from dien_batch.tables.columns._ids import ID_TYPE
from dien_batch.tables.events._histories import Histories

_FILLERS = pa.array(["0", "-1", "<pad>", "[PAD]", "pad", "PAD", "None", "null", "nan"], ID_TYPE)
_SUSPICIOUS_SHARE = 0.1  # of the users. Fewer may really repeat the same item


def padded_histories(histories: Histories, steps: int, known_items: int) -> Counter[str]:
    """For up to five ids that seem to be filler, the number of users whose history each pads.

    Filler is a run of one item, at either end of a user's latest `steps` events, that is more than
    half of them. The item is unknown to the model, or it is spelled like filler and the history has
    other items but this one nowhere else. A real item with the id 0 also occurs between others.
    """
    events, starts, ends = histories.events, histories.starts[1:-1], histories.starts[2:]
    runs = starts_a_group(events).cumsum()
    firsts = np.maximum(starts, ends - steps)
    middles, halves = (firsts + ends) // 2, (ends - firsts) // 2
    has_long_run = (runs[firsts] == runs[middles]) | (runs[ends - 1] == runs[ends - 1 - halves])
    chosen = has_long_run & (halves >= 2)
    starts, ends, middles = starts[chosen], ends[chosen], middles[chosen]

    rows, offsets = expand_groups(ends - starts)
    own = starts[rows] + offsets
    is_outside_run = runs[own] != runs[middles[rows]]
    is_same_item = is_outside_run & (events[own] == events[middles[rows]])
    others, repeats = (np.bincount(rows, x, len(starts)) for x in (is_outside_run, is_same_item))
    is_spelled_so = pc.is_in(histories.items.decode(events[middles]), _FILLERS)
    is_filler = is_spelled_so.to_numpy(zero_copy_only=False) & (others > 0) & (repeats == 0)
    is_filler |= events[middles] >= known_items

    items, users = np.unique(events[middles[is_filler]], return_counts=True)
    top = np.argsort(-users, kind="stable")[:5]
    names = [id_.decode(errors="replace") for id_ in histories.items.decode(items[top]).to_pylist()]
    return Counter(dict(zip(names, users[top].tolist(), strict=True)))


def padding_problem(padded: Counter[str], users: int) -> str | None:
    """What to tell the user, if so many of the `users` have one filler that it must be padding."""
    for filler, count in padded.most_common(1):
        if count > _SUSPICIOUS_SHARE * users:
            return (
                f"the histories seem to be padded with {filler!r}, which is most of the latest "
                f"events of {count:,} of {users:,} users. Remove the padding, or make it null"
            )
    return None
