"""Every signal, declared once. To add one:

1. Write a function from `Facts` to [rows] or [rows, columns], in the module that fits:
   `_items` (the item alone), `_seen` (the user's earlier events with this item), `_related` (the
   user's other items, or their features) or `_users` (the user's activity and click rates).
   Any numeric or boolean dtype will do, but keep values small: the ranker is fitted on float16.
   Return 0 columns where the model lacks what the signal needs, and it is left out.
   Mark a step that several signals need `@cached`. To walk histories without a loop, use
   `_seen.repeats`, or `expand_groups` as `_users.user_pace` does.
2. Add it at the end of its task's table below, under a new name that is not in `_legacy.py` either.
3. Test its values in tests/signals/test_signals.py.
4. Write its formula again under `next_item_signals` or `click_signals` in export/score_bundle.py,
   which is an independent check of the package. Add its name to the table in export/README.md.
5. Run `pytest tests/signals`, and `pytest -k the_example`, which compares the script with it.
6. `dien-batch info` lists it for a new model. To see if it helps lists, compare the figures of
   `python -m benchmarks quality lists DATA --validation` with those under `--without NAME`.

A new model gets all signals of its task, and stores their names. A stored model keeps those that it
was trained with, so a released formula never changes. Move a retired signal to `_legacy.py`.
"""

from dien_batch.signals import _items, _related, _seen, _users
from dien_batch.signals._facts import FLAG, LIFT, LOG_SHARE, Signal
from dien_batch.signals._legacy import LEGACY_SIGNALS

# Each entry is Signal(function, source, about, typical range).
NEXT_ITEM_SIGNALS = {
    "popularity": Signal(_items.popularity, "statistics", "item", LOG_SHARE),
    "covisitation": Signal(_related.covisitation, "statistics", "pair"),
    "transition": Signal(_related.transition, "statistics", "pair"),
    "seen": Signal(_seen.seen, "history", "repeat", FLAG),
    "times_seen": Signal(_seen.times_seen, "history", "repeat"),
    "age": Signal(_seen.age, "history", "repeat"),
    "is_latest": Signal(_seen.is_latest, "history", "repeat", FLAG),
    "history_length": Signal(_users.history_length, "history", "user"),
    "time_since_seen": Signal(_seen.time_since_seen, "history", "repeat", needs_time=True),
    "recency": Signal(_seen.recency, "history", "repeat", (-5, 2), needs_time=True),
    "has_moment": Signal(_seen.has_moment, "history", "user", FLAG, needs_time=True),
    "wait": Signal(_seen.wait, "history", "user", (0, 8), needs_time=True),
    "seen_as": Signal(_seen.seen_as, "history", "repeat"),
    "frequency": Signal(_seen.frequency, "history", "repeat", (0, 2)),
    "own_counts": Signal(_seen.own_counts, "history", "repeat", needs_time=True),
    "favorites": Signal(_related.favorites, "history", "pair"),
    "cooccurrence": Signal(_related.cooccurrence, "statistics", "pair", LIFT),
    "is_trained": Signal(_items.is_trained, "statistics", "item", FLAG),
    "is_described": Signal(_items.is_described, "statistics", "item", FLAG),
    "has_events": Signal(_items.has_events, "statistics", "item", FLAG),
    "decayed_counts": Signal(_items.decayed_counts, "statistics", "item"),
    "decayed_shares": Signal(_items.decayed_shares, "statistics", "item", LOG_SHARE),
    "event_ages": Signal(_items.event_ages, "statistics", "item", needs_time=True),
    "counts_distance": Signal(_items.counts_distance, "statistics", "user", needs_time=True),
}
CLICK_SIGNALS = {
    "freshness": Signal(_items.freshness, "counters", "user", needs_time=True),
    "item_recent_events": Signal(_items.item_recent_events, "counters", "item", needs_time=True),
    "item_shares": Signal(_items.item_shares, "counters", "item", needs_time=True),
    "item_rates": Signal(_items.item_rates, "counters", "item", LIFT, needs_time=True),
    "item_ages": Signal(_items.item_ages, "counters", "item", needs_time=True),
    "user_pace": Signal(_users.user_pace, "history", "user", LIFT, needs_time=True),
    "user_activity": Signal(_users.user_activity, "history", "user", needs_time=True),
    "user_rates": Signal(_users.user_rates, "history", "user", LIFT),
    "matches": Signal(_users.matches, "history", "pair", (-2, 3)),
}
# A name that is in two tables raises a TypeError here, where `|` would silently keep the last.
SIGNALS = dict(**NEXT_ITEM_SIGNALS, **CLICK_SIGNALS, **LEGACY_SIGNALS)
