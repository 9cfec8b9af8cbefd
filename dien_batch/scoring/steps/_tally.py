"""Counting what enters and leaves the scoring steps, for the summary and the checks."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import DAY
from dien_batch.options import ListOptions
from dien_batch.replay import Counters
from dien_batch.retrieval import Pairs
from dien_batch.scoring.accounting._comparison import count_log, count_mix
from dien_batch.scoring.accounting._counts import LATEST_EVENTS
from dien_batch.scoring.accounting._named_users import count_forms
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort, day_of
from dien_batch.scoring.steps._output import rejected_pairs
from dien_batch.scoring.steps._select import count_lists, count_short, list_keys
from dien_batch.signals import ranks_cold_items
from dien_batch.tables import (
    HISTORY,
    UNKNOWN,
    Field,
    Indices,
    Rows,
    encode_profiles,
    example_ids,
    find_column,
    padded_histories,
)

_RULES = {*ListOptions.model_fields, "top_k", "group_by", "nested"}
_SEARCHED_ROWS = 1000  # how far to look for the examples that a message shows
_MISSED_USERS = 5  # an item was missed if it has this many more recent users than were counted


class Tally:
    """Fills in `cohort.counts`, except for the dropped rows, which each step counts itself."""

    def __init__(self, cohort: Cohort, counters: Counters | None, is_given: bool) -> None:
        self._cohort, self._counts = cohort, cohort.counts
        timing = cohort.encoders.spec.timing
        is_ranked = cohort.options.top_k or cohort.options.top_users
        makes_lists = is_ranked and not is_given and cohort.encoders.spec.task == "next_item"
        # Only such a job can miss the items that a refresh would have admitted.
        can_miss = makes_lists and ranks_cold_items(cohort.encoders)
        self._counters = (
            counters if can_miss and not cohort.encoders.seen.items_are_long_lived else None
        )
        if counters and timing and timing.seconds_per_unit:
            self._counts.watermark = counters.watermark / DAY
        rules = cohort.options.model_dump(include=_RULES, exclude_defaults=True)
        rules |= {"candidates": is_given, "available": cohort.available is not None}
        rules |= {"exclude": cohort.exclusions is not None, "for_users": cohort.named is not None}
        rules |= {"active_since": bool(cohort.options.active_since)}  # its value changes nightly
        self._counts.rules = sorted(k if v is True else f"{k}={v}" for k, v in rules.items() if v)
        # A user whom the rules leave without candidates still counts as one of the job's users.
        self._everybody = np.empty(0, np.int64) if is_given else cohort.everybody()
        self._asked = [self._everybody]
        self._lists: list[pa.Table] = []
        self._rejected: list[pa.Table] = []
        # [users]: the end of the events that any row of that user has in its history.
        starts = cohort.histories.starts
        self._reach = np.array(starts[:-1] if is_given else starts[1:])
        self._has_cutoffs = False

    def count_input(self, batch: Batch, rejected: pa.Table | None) -> None:
        cohort, counts, rows = self._cohort, self._counts, batch.rows
        counts.rows_read += len(rows)
        if rejected is not None:
            counts.add_rejected(reasons=rejected.columns[-1])
            self._rejected.append(rejected)
        asked = np.flatnonzero(np.bincount(rows.users))
        self._asked.append(asked if cohort.named is None else np.intersect1d(asked, cohort.named))
        counts.users += len(self._asked[-1])  # for the progress bar; `finish` counts each once
        np.maximum.at(self._reach, cohort.histories.known_users(rows.users), rows.ends)
        counts.unknown_item_rows += self._count_unknown("unknown_items", rows.items)
        counts.add_values(cohort.encoders.count_unknown(context=rows.context))
        if batch.given is not None:
            has_times = find_column(batch.given.schema, cohort.columns.timestamp) is not None
            self._has_cutoffs = has_times and not cohort.options.ignore_time
            self._find_unknown_values("context", cohort.encoders.context, batch.given)
            if cohort.options.top_k:
                keys = list_keys(cohort, batch)
                if cohort.named is not None:
                    keys = keys.filter(np.isin(keys["user"], cohort.named))
                self._lists.append(keys)
        if cohort.available and batch.given is not None:
            sides = {"candidates": cohort.items.decode(rows.items[:_SEARCHED_ROWS])}
            self._add_examples("unavailable", sides | {"available": cohort.available.items.ids})

    def count_output(self, batch: Batch) -> None:
        options = self._cohort.options
        self._counts.add_written(batch.results["score"].to_numpy())
        if k := options.top_k or options.top_users:
            lists = count_lists(pa.concat_tables(self._lists)) if self._lists else None
            if options.top_k and batch.given is None:
                lists = len(self._everybody)
            self._counts.short_lists = count_short(batch.results["rank"].to_numpy(), k, lists)

    def take_rejected(self, like: Rows) -> pa.Table:
        """The rows that were rejected since the last call, or an empty table of their columns."""
        rejected, self._rejected = self._rejected, []
        return pa.concat_tables(rejected or [rejected_pairs(self._cohort, like[np.arange(0)], "")])

    def finish(self) -> None:
        """Count users and events after the last batch, since one user may be in several."""
        self._count_users(np.flatnonzero(np.bincount(np.concatenate(self._asked))))
        self._count_events()
        self._count_missed_events()
        self._count_exclusions()

    def _count_users(self, users: Indices) -> None:
        cohort, counts, histories = self._cohort, self._counts, self._cohort.histories
        owners = histories.known_users(users)
        cold = users[self._reach[owners] == histories.starts[owners]]
        counts.users, counts.cold_users = len(users), len(cold)
        unasked = np.setdiff1d(np.arange(1, histories.users.size), users, assume_unique=True)
        counts.users_without_rows = len(unasked)
        others = histories.users.decode(unasked[:3]) if len(unasked) else histories.users.ids
        sides = {"those users": cohort.users.decode(cold[:3]), "the histories' users": others}
        self._add_examples("cold_users", sides)
        if cohort.named is not None:
            counts.forms_of_known = count_forms(histories.users.ids)
            counts.forms_of_cold = count_forms(cohort.users.decode(cold))
            # A named user without events may well have no profile either.
            users = np.setdiff1d(users, cold, assume_unique=True)

        profiles = encode_profiles(cohort.encoders.profile, cohort.profiles, cohort.users)
        counts.add_values(
            cohort.encoders.count_unknown(
                profile=profiles[users][:, cohort.encoders.profile_starts[:-1]]
            )
        )
        if cohort.profiles:
            missing = users[~np.isin(users, cohort.users.encode(cohort.profiles.ids))]
            counts.users_without_profile = len(missing)
            sides = {"those": cohort.users.decode(missing[:3]), "the table's": cohort.profiles.ids}
            self._add_examples("missing_users", sides)
            self._find_unknown_values("profile", cohort.encoders.profile, cohort.profiles.rows)
        if cohort.available and cohort.available.by and cohort.profiles:
            counts.users_without_stock = int(np.count_nonzero(cohort.stores(users) == UNKNOWN))
            names, stores = cohort.available.store_names(cohort.profiles), cohort.available.stores
            sides = {
                "theirs": names.filter(stores.encode(names) == UNKNOWN),
                "the stock's": stores.ids,
            }
            self._add_examples("no_stock", sides)

    def _count_exclusions(self) -> None:
        cohort, counts, pairs = self._cohort, self._counts, self._cohort.exclusions
        if pairs is None:
            return
        counts.exclude_totals["rows"] = pairs.rows
        counts.exclude_matches["rows"] = pairs.usable_rows
        for side in ("users", "items"):
            ids, known = getattr(pairs, side).ids, getattr(cohort, side)
            unknown = ids.filter(known.encode(ids) == UNKNOWN)
            counts.exclude_totals[side] = len(ids)
            counts.exclude_matches[side] = len(ids) - len(unknown)
            others = known.decode(np.arange(1, min(known.size, 4)))
            self._add_examples(f"exclude {side}", {"those": unknown, "the job's": others})

    def _count_events(self) -> None:
        cohort, counts, histories = self._cohort, self._counts, self._cohort.histories
        encoders = cohort.encoders
        counts.has_counters = cohort.counted_items is not None
        counts.history_rows += cohort.log.rows
        counts.skipped_events = histories.skipped
        count_log(counts, encoders, histories, cohort.layout)
        if cohort.layout.in_lists:
            counts.null_list_entries = int(np.count_nonzero(cohort.log.item == UNKNOWN))
        counts.padded_users = padded_histories(
            histories, encoders.spec.max_history, encoders.items.size
        )
        if times := histories.times:
            counts.first_event = day_of(times, pc.min)
            latest = times.take(pc.top_k_unstable(times.values, LATEST_EVENTS).to_numpy())
            counts.latest_events = sorted(filter(None, (latest.nanoseconds() / 1e9 / DAY).tolist()))

        # An event that is later than all of its user's rows is nobody's history.
        past: slice | np.ndarray = slice(None)
        if self._has_cutoffs:
            past = np.arange(len(histories.events)) < self._reach[histories.owners]
        items = histories.events[past]
        counts.unknown_item_events = self._count_unknown(HISTORY, items)
        counts.add_values({HISTORY: (counts.unknown_item_events, len(items))})
        if encoders.event:
            count_mix(counts, encoders, cohort.events["features"][past])
            self._find_unknown_values("event", encoders.event, pa.table(histories.extras))

    def _count_missed_events(self) -> None:
        """Count the events of items that became popular after the bundle's counts end.

        Where items live for hours, many such events mean that a refresh was skipped.
        """
        cohort, histories = self._cohort, self._cohort.histories
        if not (self._counters and cohort.encoders.spec.timing and histories.times):
            return
        is_later = cohort.encoders.spec.timing.read(histories.times) > self._counters.last_counted
        items, places = np.unique(histories.events[is_later], return_inverse=True)
        users = np.bincount(Pairs(histories.owners[is_later], places).distinct().items)
        counted = self._counters.read(histories.items.decode(items)).counts[:, -1, 0]
        is_missed = users >= counted + _MISSED_USERS
        self._counts.uncounted_events = len(places)
        self._counts.missed_events = int(np.count_nonzero(is_missed[places]))

    def _count_unknown(self, check: str, items: Indices) -> int:
        catalog = self._cohort.encoders.items
        unknown = items[self._cohort.is_unknown(items)]
        if len(unknown):
            shown = self._cohort.items.decode(pc.unique(unknown[:_SEARCHED_ROWS]).to_numpy()[:3])
            self._add_examples(check, {"those items": shown, "the model's": catalog.ids[:3]})
        return len(unknown)

    def _find_unknown_values(self, group: str, fields: Sequence[Field], table: pa.Table) -> None:
        for field in fields:
            key, name = f"{group}.{field.spec.name}", find_column(table.schema, field.spec.name)
            if name and self._counts.unknown_values[key]:
                column = table[name][:_SEARCHED_ROWS]
                unknown = column.filter(field.encode(column)[:, 0] == UNKNOWN)[:20].to_pylist()
                if shown := [*dict.fromkeys(f"{value!r:.40}" for value in unknown)][:3]:
                    self._counts.add_example(key, "those values", ", ".join(shown))
                self._add_examples(key, {"the model's": field.values.ids})

    def _add_examples(self, check: str, sides: dict[str, pa.Array]) -> None:
        for side, ids in sides.items():
            if len(ids):
                self._counts.add_example(check, side, example_ids(ids[:_SEARCHED_ROWS]))
