"""The last step: indices become ids again, in a table."""

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.options import Options
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import Rows, find_column, restore_ids, with_types


def to_table(cohort: Cohort, batch: Batch) -> pa.Table:
    """The given columns, or else the pair's ids, and then the results."""
    table = (
        _pairs(cohort, batch.rows) if batch.given is None else with_types(batch.given, batch.schema)
    )
    for key, column in batch.results.items():
        table = table.append_column(getattr(cohort.columns, key), column)
    cohort.counts.add_written(batch.results["score"].to_numpy())
    return table


def rejected_pairs(cohort: Cohort, rows: Rows, reason: str) -> pa.Table:
    """Of candidates that the job made."""
    return _pairs(cohort, rows).append_column("reason", pa.repeat(reason, len(rows)))


def check_new_columns(schema: pa.Schema, columns: Columns, options: Options) -> None:
    """Refuse to write over a column of the user's."""
    ranked = options.top_k or options.top_users
    written = {"score": True, "rank": ranked, "explanation": options.explain}
    for key in (key for key, wanted in written.items() if wanted):
        if taken := find_column(schema, getattr(columns, key)):
            raise DienError(
                f"The output would have two columns named {taken!r}. "
                f"Give the new one another name with --column {key}=NAME."
            )
        schema = schema.append(pa.field(getattr(columns, key), pa.null()))


def _pairs(cohort: Cohort, rows: Rows) -> pa.Table:
    # All items that may be listed decide the type, so that it is the same in every bucket.
    if cohort.options.top_users and cohort.available:
        items = restore_ids(cohort.available.items.ids, cohort.available.id_type)
        items = items.take(cohort.places_in_available(rows.items) - 1)
    else:
        items = restore_ids(cohort.encoders.items.ids, cohort.item_type).take(rows.items - 1)
    users = restore_ids(cohort.users.ids, cohort.user_type).take(rows.users - 1)
    table = pa.table({cohort.columns.user_id: users, cohort.columns.item_id: items})
    check_new_columns(table.schema, cohort.columns, cohort.options)
    return table
