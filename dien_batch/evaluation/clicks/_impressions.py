"""The labelled rows that a backtest of clicks judges, and the moment at which each is scored."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError, did_you_mean
from dien_batch.evaluation._fingerprints import hash_sample
from dien_batch.evaluation._period import period_starts
from dien_batch.evaluation._queries import split_by
from dien_batch.evaluation._setup import Setup
from dien_batch.options import BacktestOptions
from dien_batch.scoring import Measure
from dien_batch.tables import (
    UNKNOWN,
    Indices,
    Mask,
    Table,
    Times,
    Vocabulary,
    canonical_ids,
    find_column,
    inexact_ids,
    number_values,
    plain_table,
    read_labels,
    require_column,
)

_MAX_VALUES = 1000  # of --by
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledRows:
    """Each array has one entry for each row."""

    table: pa.Table
    """The columns that the models and the flags name."""
    user_ids: pa.Array
    item_ids: pa.Array
    users: Indices
    """Numbers that tell the users apart."""
    labels: Mask
    weights: np.ndarray
    """How many impressions each stands for, if negatives were left out."""
    times: Times | None
    skipped: int
    """Rows without a usable user, item, label or time."""
    unusable: Measure
    """Those of them that the judged period can be taken to have."""
    users_with_truth: int
    """Before `max_users` of them were chosen."""

    @classmethod
    def read(cls, source: Table, setup: Setup, own: BacktestOptions) -> "LabelledRows":
        """The rows from --as-of up to --until."""
        columns, schema = setup.columns, source.schema
        user, item, label = (
            require_column(schema, getattr(columns, key), key, source.role)
            for key in ("user_id", "item_id", "label")
        )
        time = _time_column(source, setup, own.ignore_time)
        flagged = {"--group-by": own.group_by, "--by": own.by}
        named = [_flag_column(schema, name, flag) for flag, name in flagged.items() if name]
        wanted = [*setup.model.encoders.spec.labels[1:]]
        wanted += [x.spec.name for each in setup.bundles.values() for x in each.encoders.context]
        found = filter(None, [time, *(find_column(schema, name) for name in wanted)])
        table = plain_table(source.select([user, item, label, *named, *found]).read())

        times = setup.clock.read(table[time], f"column {time!r} of the samples") if time else None
        elsewhen = 0
        if times:
            rows, untimed = np.flatnonzero(_is_judged(times, setup)), times.values.null_count
            # Rows without a time are taken to be spread as the others are.
            elsewhen = untimed * (len(table) - len(rows)) // max(len(table) - untimed, 1)
            table, times = table.take(rows), times.take(rows)
        for name in (user, item):
            if problem := inexact_ids(table[name], name):
                raise DienError(problem)
        user_ids, item_ids = canonical_ids(table[user], user), canonical_ids(table[item], item)
        labels = read_labels(table[label], label)
        keys = [user_ids, item_ids, labels, *([times.values] if times else [])]
        usable = np.all([np.asarray(key.is_valid(), bool) for key in keys], axis=0)
        if not usable.any():
            raise DienError(
                "No row of the samples has a user, an item, a label and a time from --as-of up to "
                "--until. Check the table, and those times."
            )
        if skipped := int(np.count_nonzero(~usable)):
            _log.warning(f"Skipped {skipped:,} samples without a usable user, item, label or time.")

        ids, users = Vocabulary.encoding(pc.if_else(usable, user_ids, None))
        chosen = hash_sample(ids.ids, own.max_users) + 1
        rows = np.flatnonzero(np.isin(users, chosen))
        is_positive = labels.take(rows).to_numpy()
        return cls(
            table.take(rows),
            user_ids.take(rows),
            item_ids.take(rows),
            users[rows],
            is_positive,
            np.where(is_positive, 1, 1 / (own.negative_rate or 1)),
            times and times.take(rows),
            skipped,
            Measure("skipped_samples", skipped - elsewhen, len(table) - elsewhen, source.role),
            len(ids.ids),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def column(self, name: str) -> pa.ChunkedArray | None:
        found = find_column(self.table.schema, name)
        return None if found is None else self.table[found]

    def groups(self, name: str | None) -> Indices | None:
        """A number for each request. A row that names none is a request of its own."""
        if name is None:
            return None
        numbers = number_values(self.column(name), name)
        return np.where(numbers == UNKNOWN, -np.arange(len(self)), numbers)

    def parts_by(self, name: str | None, user_column: str) -> dict[str, Indices]:
        """The rows that have each value of a column, in the values' order."""
        column = self.column(name) if name else None
        if not name or column is None:
            return {}
        numbers = number_values(column, name)
        if numbers.max() > _MAX_VALUES or name.casefold() == user_column.casefold():
            raise DienError(
                f"--by takes a column with up to {_MAX_VALUES:,} values that users share, and "
                f"{name!r} has {numbers.max():,}. For a user's requests, give --group-by."
            )
        return {
            str(column[rows[0]].as_py()) if numbers[rows[0]] else "(missing)": rows
            for rows in split_by(numbers)
        }

    def cutoffs(self, setup: Setup) -> Times:
        """The start of each row's period; for the first period, --as-of or else the first row."""
        assert self.times
        if not setup.period:
            return self.times
        starts = period_starts(self.times, setup.period, setup.model.encoders.spec.timing)
        first = Times(self.times.name, pa.chunked_array([[pc.min(self.times.values)]]))
        return _no_earlier_than(starts, setup.as_of or first)


def _no_earlier_than(times: Times, first: Times) -> Times:
    if times.are_numbers:
        values = np.maximum(times.values.to_numpy(), first.values.to_numpy())
        return Times(times.name, pa.chunked_array([values]))
    dtype = pa.timestamp("ns" if first.values.type.unit == "ns" else "us", times.zone)
    values, least = times.values.cast(dtype), first.values.cast(dtype)[0]
    return Times(times.name, pc.if_else(pc.less(values, least), least, values))


def _time_column(source: Table, setup: Setup, ignore_time: bool) -> str | None:
    name, is_needed = setup.columns.timestamp, setup.as_of or setup.until
    if ignore_time and not is_needed:
        return None
    if not is_needed and not find_column(source.schema, name):
        raise DienError(
            f"The samples have no column {name!r}, so nothing tells what each may see. Name it "
            "with --column timestamp=NAME or, if all the histories are earlier, give --ignore-time."
        )
    return require_column(source.schema, name, "timestamp", source.role)


def _flag_column(schema: pa.Schema, name: str, flag: str) -> str:
    found = find_column(schema, name)
    if found is None:
        raise DienError(
            f"{flag} names {name!r}, but the samples have only {', '.join(schema.names)}."
            f"{did_you_mean(name, schema.names)} Name one of those."
        )
    return found


def _is_judged(times: Times, setup: Setup) -> Mask:
    """Rows without a time are kept here, to be counted as skipped."""
    kept = ~times.before(setup.as_of) if setup.as_of else np.ones(len(times.values), bool)
    if setup.until:
        kept &= times.before(setup.until) | times.values.is_null().to_numpy()
    return kept
