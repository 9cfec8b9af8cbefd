"""The labelled impressions that a backtest of clicks is scored on."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._queries import period_starts, split_by
from dien_batch.evaluation._setup import Setup
from dien_batch.options import BacktestOptions
from dien_batch.scoring import Measure
from dien_batch.tables import (
    UNKNOWN,
    Indices,
    Table,
    Times,
    Vocabulary,
    canonical_ids,
    find_column,
    flag_column,
    inexact_ids,
    number_values,
    plain_table,
    read_labels,
)

_MAX_VALUES = 1000  # of --by. A column with more holds ids, and not segments
_log = logging.getLogger(__name__)


class LabelledRows:
    """The usable samples from --as-of up to --until, of at most --max-users users.

    `table`, `user_ids`, `item_ids`, `users`, `labels`, `weights` and `times` are all [rows].
    """

    def __init__(self, source: Table, setup: Setup, flags: BacktestOptions) -> None:
        self._setup, schema = setup, source.schema
        user, item, label = setup.require_columns(source, "user_id", "item_id", "label")
        time = _time_column(source, setup, flags.ignore_time)
        flagged = {"--group-by": flags.group_by, "--by": flags.by}
        named = [flag_column(schema, x, flag, source.role) for flag, x in flagged.items() if x]
        context = [x.spec.name for each in setup.bundles.values() for x in each.encoders.context]
        optional = (find_column(schema, x) for x in (*setup.encoders.spec.labels[1:], *context))
        names = [user, item, label, *named, *filter(None, [time, *optional])]
        table = plain_table(source.select(names).read())

        times, untimed_outside = setup.read_times(table, time, "samples") if time else None, 0
        if times:
            rows, untimed = _rows_in_range(times, setup), times.values.null_count
            # Assume that the rows without a time are spread over time as the others are.
            untimed_outside = untimed * (len(table) - len(rows)) // max(len(table) - untimed, 1)
            table, times = table.take(rows), times.take(rows)
        for name in (user, item):
            if problem := inexact_ids(table[name], name):
                raise DienError(problem)
        user_ids, item_ids = canonical_ids(table[user], user), canonical_ids(table[item], item)
        labels = read_labels(table[label], label)
        required = [user_ids, item_ids, labels, *([times.values] if times else [])]
        usable = np.all([np.asarray(column.is_valid(), bool) for column in required], axis=0)
        if not usable.any():
            raise DienError(
                "No row of the samples has a user, an item, a label and a time from --as-of up to "
                "--until. Check the table, and those times."
            )
        if skipped := int(np.count_nonzero(~usable)):
            _log.warning(f"Skipped {skipped:,} samples without a usable user, item, label or time.")
        in_range = skipped - untimed_outside, len(table) - untimed_outside
        self.skipped, self.unusable = skipped, Measure("skipped_samples", *in_range, source.role)

        everybody, users = Vocabulary.encoding(pc.if_else(usable, user_ids, None))
        self.users_with_truth = len(everybody.ids)
        rows = np.flatnonzero(np.isin(users, hash_sample(everybody.ids, flags.max_users) + 1))
        self.table, self.times = table.take(rows), times and times.take(rows)
        self.user_ids, self.item_ids = user_ids.take(rows), item_ids.take(rows)
        self.users, self.labels = users[rows], labels.take(rows).to_numpy()
        self.weights = np.where(self.labels, 1, 1 / (flags.negative_rate or 1))
        """How many impressions each row stands for, if negatives were sampled."""
        stated = setup.config.training.period
        period = setup.encoders.spec.scored_every if stated is None else stated
        self.period = None if flags.ignore_time else period
        """Of both models' jobs. 0 scores each row at its own time, and None ignores times."""

    def column(self, name: str) -> pa.ChunkedArray | None:
        found = find_column(self.table.schema, name)
        return None if found is None else self.table[found]

    def requests(self, name: str) -> Indices:
        """[rows]: numbers for --group-by. A row without a value is a request of its own."""
        numbers = number_values(self.column(name), name)
        return np.where(numbers == UNKNOWN, -np.arange(len(numbers)), numbers)

    def segments(self, name: str) -> dict[str, Indices]:
        """For --by, the rows that have each value of the column, in the values' order."""
        column: pa.ChunkedArray = self.column(name)
        numbers = number_values(column, name)
        if numbers.max() > _MAX_VALUES or name.casefold() == self._setup.columns.user_id.casefold():
            raise DienError(
                f"--by takes a column with up to {_MAX_VALUES:,} values that users share, and "
                f"{name!r} has {numbers.max():,}. For a user's requests, give --group-by."
            )
        return {
            str(column[rows[0]].as_py()) if numbers[rows[0]] else "(missing)": rows
            for rows in split_by(numbers)
        }

    def cut_offs(self) -> Times | None:
        """[rows]: when each row's job starts. The first starts at --as-of, or at the first row."""
        times, as_of = self.times, self._setup.as_of
        if self.period is None:
            return as_of and as_of.take(np.zeros(len(self.labels), np.int64))
        if not (times and self.period):
            return times
        starts = period_starts(times, self.period, self._setup.encoders.spec.timing).values
        first = as_of.values if as_of else pa.chunked_array([[pc.min(times.values)]])
        if times.are_numbers:
            latest = pa.chunked_array([np.maximum(starts.to_numpy(), first.to_numpy())])
        else:
            dtype = pa.timestamp("ns" if first.type.unit == "ns" else "us", times.zone)
            starts, first = starts.cast(dtype), first.cast(dtype)[0]
            latest = pc.if_else(pc.less(starts, first), first, starts)
        return Times(times.name, latest)


def _time_column(source: Table, setup: Setup, ignore_time: bool) -> str | None:
    name, has_range = setup.columns.timestamp, setup.as_of or setup.until
    if ignore_time and not has_range:
        return None
    if not has_range and not find_column(source.schema, name):
        raise DienError(
            f"The samples have no column {name!r}, so nothing tells what each may see. Name it "
            "with --column timestamp=NAME or, if all the histories are earlier, give --ignore-time."
        )
    return setup.require_columns(source, "timestamp")[0]


def _rows_in_range(times: Times, setup: Setup) -> Indices:
    """From --as-of up to --until. Rows without a time are kept, to be counted as skipped."""
    kept = ~times.before(setup.as_of) if setup.as_of else np.ones(len(times.values), bool)
    if setup.until:
        kept &= times.before(setup.until) | times.values.is_null().to_numpy()
    return np.flatnonzero(kept)
