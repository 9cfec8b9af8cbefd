"""Histories that were padded to one length. The filler would push the real events out of sight."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._groups import expand_groups
from dien_batch.tables.columns._ids import ID_TYPE
from dien_batch.tables.events._histories import Histories

_FILLERS = pa.array(["0", "-1", "<pad>", "[PAD]", "pad", "PAD", "None", "null", "nan"], ID_TYPE)
_SUSPICIOUS_SHARE = 0.1  # of the users; real ones do not all dwell on one and the same item


def padded_histories(histories: Histories, steps: int, known_items: int) -> Counter[str]:
    """For each id that seems to be filler, how many users' latest `steps` events it mostly fills.

    Filler comes as a run at either end, and is unknown to the model or spelled as filler is. A
    real item with the id 0 differs in that it also comes between others, or is all of a history.
    """
    starts, ends = histories.starts[1:-1], histories.starts[2:]
    starts, events, found = np.maximum(starts, ends - steps), histories.events, Counter[str]()
    runs = (np.diff(events, prepend=-1) != 0).cumsum()
    middles, halves = (starts + ends) // 2, (ends - starts) // 2
    # A run at either end that passes the middle is more than half.
    is_padded = (runs[starts] == runs[middles]) | (runs[ends - 1] == runs[ends - 1 - halves])
    chosen = is_padded & (halves >= 2)
    starts, ends, middles = histories.starts[1:-1][chosen], ends[chosen], middles[chosen]
    rows, offsets = expand_groups(ends - starts)
    own = starts[rows] + offsets
    is_other_run = runs[own] != runs[middles[rows]]
    is_again = is_other_run & (events[own] == events[middles[rows]])
    others, again = (np.bincount(rows, x, len(starts)) for x in (is_other_run, is_again))
    is_spelled_so = pc.is_in(histories.items.decode(events[middles]), _FILLERS)
    is_filler = is_spelled_so.to_numpy(zero_copy_only=False) & (others > 0) & (again == 0)
    is_filler |= events[middles] >= known_items
    items, users = np.unique(events[middles[is_filler]], return_counts=True)
    for best in np.argsort(-users, kind="stable")[:5]:
        name = histories.items.decode(items[[best]])[0].as_py().decode(errors="replace")
        found[name] = int(users[best])
    return found


def padding_problem(padded: Counter[str], users: int) -> str | None:
    """What to tell the user, if so many of the `users` have one filler that it must be padding."""
    for filler, count in padded.most_common(1):
        if count > _SUSPICIOUS_SHARE * users:
            return (
                f"the histories seem to be padded with {filler!r}, which is most of the latest "
                f"events of {count:,} of {users:,} users. Remove the padding, or make it null"
            )
    return None
