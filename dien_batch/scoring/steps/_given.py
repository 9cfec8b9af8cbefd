"""Reading a table of candidates: which rows can be scored, and why the others cannot."""

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError, did_you_mean
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._output import check_new_columns
from dien_batch.tables import (
    UNKNOWN,
    Mask,
    Times,
    canonical_ids,
    encode_rows,
    find_column,
    number_values,
    plain_column,
    require_column,
    with_types,
    without_views,
)

_ROLE = "candidates"


def read_candidates(cohort: Cohort, given: pa.Table) -> tuple[Batch, pa.Table]:
    """The rows that can be scored, encoded, and the others with a `reason` column."""
    columns, table = cohort.columns, without_views(given)
    check_new_columns(table.schema, columns, cohort.options)
    user = require_column(table.schema, columns.user_id, "user_id", _ROLE)
    item = require_column(table.schema, columns.item_id, "item_id", _ROLE)
    users, items = canonical_ids(table[user], user), canonical_ids(table[item], item)
    reasons = [_id_problems(table[user], users, user), _id_problems(table[item], items, item)]

    times = None
    time = None if cohort.options.ignore_time else find_column(table.schema, columns.timestamp)
    if time:
        times = cohort.clock.read(table[time], f"column {time!r} of the {_ROLE} table")
        reasons.append(pc.if_else(times.values.is_null(), f"missing {time}", None))

    if cohort.options.group_by:
        group = flag_column(table.schema, cohort.options.group_by, "--group-by")
        reasons.append(_where(number_values(table[group], group) == UNKNOWN, f"missing {group}"))
    if cohort.options.reject_unknown_items:
        reasons.append(_where(cohort.encoders.items.encode(items) == UNKNOWN, "unknown item"))

    reason = pc.coalesce(*reasons).combine_chunks()
    rejected = table.append_column(_reason_name(table.schema), reason).filter(reason.is_valid())
    if len(rejected):
        usable = reason.is_null()
        table, users, items = table.filter(usable), users.filter(usable), items.filter(usable)
        times = times and Times(times.name, times.values.filter(usable))

    context = encode_rows(cohort.encoders.context, table, _ROLE)
    rows = cohort.rows(cohort.encode_users(users), cohort.encode_items(items), context, times)
    return Batch(rows, table, given.schema), with_types(rejected, given.schema)


def flag_column(schema: pa.Schema, name: str, flag: str) -> str:
    found = find_column(schema, name)
    if found is None:
        raise DienError(
            f"{flag} names {name!r}, but the candidates have only {', '.join(schema.names)}."
            f"{did_you_mean(name, schema.names)} Add the column, or name another."
        )
    return found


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
