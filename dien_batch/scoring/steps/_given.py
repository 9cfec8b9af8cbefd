"""Reading a table of candidates: which rows can be scored, and why the others cannot."""

import shlex
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort, day_of
from dien_batch.scoring.steps._rules import is_strict_audience
from dien_batch.tables import (
    UNKNOWN,
    Mask,
    Times,
    canonical_ids,
    find_column,
    flag_column,
    number_values,
    plain_column,
    require_column,
    with_types,
    without_views,
)

_ROLE = "candidates"
# To find a time column under another name, this many of its values are read. They count as times
# if their median is within this many days of the histories.
_SAMPLE_ROWS, _NEAR_DAYS = 100, 365


def read_candidates(cohort: Cohort, given: pa.Table) -> tuple[Batch, pa.Table]:
    """The rows that can be scored, encoded, and the others with a `reason` column."""
    columns, table = cohort.columns, without_views(given)
    user = require_column(table.schema, columns.user_id, "user_id", _ROLE)
    item = require_column(table.schema, columns.item_id, "item_id", _ROLE)
    users, items = canonical_ids(table[user], user), canonical_ids(table[item], item)
    reasons = [_id_problems(table[user], users, user), _id_problems(table[item], items, item)]

    times = None
    if time := _time_column(cohort, table):
        times = cohort.clock.read(table[time], f"column {time!r} of the {_ROLE} table")
        cohort.counts.add_cutoff(day_of(times, pc.min))
        reasons.append(pc.if_else(times.values.is_null(), f"missing {time}", None))

    if cohort.options.group_by:
        group = flag_column(table.schema, cohort.options.group_by, "--group-by", _ROLE)
        reasons.append(_where(number_values(table[group], group) == UNKNOWN, f"missing {group}"))
    if cohort.options.reject_unknown_items or is_strict_audience(cohort, given=True):
        reasons.append(_where(cohort.is_unknown(cohort.encode_items(items)), "unknown item"))

    reason = pc.coalesce(*reasons).combine_chunks()
    rejected = table.append_column(_reason_name(table.schema), reason).filter(reason.is_valid())
    if len(rejected):
        usable = reason.is_null()
        table, users, items = table.filter(usable), users.filter(usable), items.filter(usable)
        times = times and Times(times.name, times.values.filter(usable))

    rows = cohort.rows(cohort.encode_users(users), cohort.encode_items(items), table, times)
    return Batch(rows, table, given.schema), with_types(rejected, given.schema)


def _time_column(cohort: Cohort, table: pa.Table) -> str | None:
    """The column that holds each row's cut-off, if there is one."""
    options, name = cohort.options, cohort.columns.timestamp
    if options.ignore_time:
        return None
    if cohort.has_own_time_column:
        return require_column(table.schema, name, "timestamp", _ROLE)
    found, is_next_item = find_column(table.schema, name), cohort.encoders.spec.task == "next_item"
    if not (found or options.as_of or is_next_item) and (
        other := _other_time_column(cohort, table)
    ):
        raise DienError(
            f"The {_ROLE} have no column {name!r}, but {other!r} holds times before the end of the "
            "histories, so a row's own outcome could be in its history. If it says when the row "
            f"was shown, rename it or give --column {shlex.quote(f'timestamp={other}')}. "
            "If not, give --ignore-time or --as-of."
        )
    return found


def _other_time_column(cohort: Cohort, table: pa.Table) -> str | None:
    """A column that no option or feature names, and whose times fall within the histories'."""
    times, columns = cohort.histories.times, cohort.columns
    first, last = (day_of(times, choose) if times else None for choose in (pc.min, pc.max))
    if not (last and len(table)):
        return None
    named = [columns.user_id, columns.item_id, *(f.spec.name for f in cohort.encoders.context)]
    known = {name.casefold() for name in named}
    has_labels = find_column(table.schema, columns.label)
    rows = np.arange(0, len(table), len(table) // _SAMPLE_ROWS + 1)
    for name in (name for name in table.column_names if name.casefold() not in known):
        with suppress(DienError):  # most columns do not hold times
            read = cohort.clock.read(table[name].take(rows), name)
            days = Times(name, read.values.drop_null()).nanoseconds() / 86_400e9
            # Without labels, one value in all rows (such as a folder's date) only names the run.
            if len(days) and (has_labels or np.ptp(days) > 0):
                is_near = max((first or 0) - _NEAR_DAYS, 0) < np.median(days) < last + _NEAR_DAYS
                if is_near and days[days > 0].min() <= last:
                    return name
    return None


def _where(is_faulty: Mask, reason: str) -> pa.Array:
    return pc.if_else(pa.array(is_faulty), reason, None)


def _reason_name(schema: pa.Schema) -> str:
    name = "reason"
    while find_column(schema, name):
        name = "_" + name
    return name


def _id_problems(column: pa.ChunkedArray, ids: pa.Array, name: str) -> pa.ChunkedArray:
    if ids.null_count == 0:
        return pa.chunked_array([pa.nulls(len(ids), pa.string())])
    column = plain_column(column)
    numeric = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    present = pc.and_(pc.invert(column.is_null(nan_is_null=True)), numeric)
    problem = pc.if_else(present, f"{name} is not an exact whole number", f"missing {name}")
    return pc.if_else(ids.is_null(), problem, None)
