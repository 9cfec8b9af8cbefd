"""Reading a table of candidates: which rows can be scored, and why the others cannot."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.scoring._options import Options
from dien_batch.tables._ids import canonical_ids
from dien_batch.tables._schemas import find_column, plain_column, require_column
from dien_batch.tables._times import Clock, Times

ROLE = "candidates"


@dataclass(frozen=True)
class Candidates:
    rows: pa.Table
    users: pa.Array | pa.ChunkedArray
    items: pa.Array | pa.ChunkedArray
    """Canonical ids, as are `users`."""
    times: Times | None

    @classmethod
    def read(
        cls, table: pa.Table, columns: Columns, options: Options, clock: Clock
    ) -> tuple["Candidates", pa.Table]:
        """The rows that can be scored, and the others with a `reason` column."""
        user = require_column(table.schema, columns.user_id, "user_id", ROLE)
        item = require_column(table.schema, columns.item_id, "item_id", ROLE)
        users, items = canonical_ids(table[user], user), canonical_ids(table[item], item)
        reasons = [_id_problems(table[user], users, user), _id_problems(table[item], items, item)]

        times = None
        time = None if options.ignore_time else find_column(table.schema, columns.timestamp)
        if time:
            times = clock.read(table[time], f"column {time!r} of the {ROLE} table")
            reasons.append(pc.if_else(times.values.is_null(), f"missing {time}", None))

        reason = pc.coalesce(*reasons)
        reason_name = "reason"
        while find_column(table.schema, reason_name):
            reason_name = "_" + reason_name
        rejected = table.append_column(reason_name, reason).filter(reason.is_valid())
        return cls(table, users, items, times).filter(reason.is_null()), rejected

    def filter(self, keep: pa.Array) -> "Candidates":
        if pc.all(keep, min_count=0).as_py():
            return self
        times = self.times and Times(self.times.name, self.times.values.filter(keep))
        return Candidates(
            self.rows.filter(keep), self.users.filter(keep), self.items.filter(keep), times
        )


def check_new_columns(schema: pa.Schema, columns: Columns, options: Options) -> None:
    """Refuse to write over a column of the user's."""
    written = {"score": True, "rank": options.top_k, "explanation": options.explain}
    for key in (key for key, wanted in written.items() if wanted):
        if taken := find_column(schema, getattr(columns, key)):
            raise DienError(
                f"The output would have two columns named {taken!r}. "
                f"Give the new one another name with --column {key}=NAME."
            )
        schema = schema.append(pa.field(getattr(columns, key), pa.null()))


def _id_problems(column: pa.ChunkedArray, ids: pa.Array, name: str) -> pa.ChunkedArray:
    if ids.null_count == 0:
        return pa.chunked_array([pa.nulls(len(ids), pa.string())])
    column = plain_column(column)
    numeric = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    present = pc.and_(pc.invert(column.is_null(nan_is_null=True)), numeric)
    problem = pc.if_else(present, f"{name} is not an exact whole number", f"missing {name}")
    return pc.if_else(ids.is_null(), problem, None)
