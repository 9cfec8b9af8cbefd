"""The last step: indices become ids again, in a table."""

import re

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.options import Options
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import Rows, find_column, restore_ids, with_types


def to_table(cohort: Cohort, batch: Batch) -> pa.Table:
    """The given columns, or else the pair's ids, and then the results."""
    if batch.given is None:
        table = _pairs(cohort, batch.rows)
    else:
        table = with_types(batch.given, batch.schema)
        table = table.rename_columns(kept_names(table.schema, cohort.columns, cohort.options))
    for key, column in batch.results.items():
        table = table.append_column(getattr(cohort.columns, key), column)
    return table


def rejected_pairs(cohort: Cohort, rows: Rows, reason: str) -> pa.Table:
    """Of candidates that the job made."""
    return _pairs(cohort, rows).append_column("reason", pa.repeat(reason, len(rows)))


def kept_names(schema: pa.Schema, columns: Columns, options: Options) -> list[str]:
    """What the output calls the given columns. None is written over.

    Candidates with a score and a rank are another model's lists, whose results stay beside the new
    ones as `previous_score` and so on.
    """
    names = schema.names
    if find_column(schema, columns.score) and find_column(schema, columns.rank):
        results = "|".join(map(re.escape, (columns.score, columns.rank, columns.explanation)))
        is_result = re.compile(f"(previous_)*({results})", re.IGNORECASE).fullmatch
        names = [f"previous_{name}" if is_result(name) else name for name in names]
    taken = {name.casefold(): name for name in names}
    ranked = options.top_k or options.top_users
    written = {"score": True, "rank": ranked, "explanation": options.explain}
    for key in (key for key, wanted in written.items() if wanted):
        name = getattr(columns, key)
        if name.casefold() in taken:
            raise DienError(
                f"The output would have two columns named {taken[name.casefold()]!r}. "
                f"Give the new one another name with --column {key}=NAME."
            )
        taken[name.casefold()] = name
    return names


def _pairs(cohort: Cohort, rows: Rows) -> pa.Table:
    schema = cohort.table.schema
    # All items that may be listed decide the type, so that it is the same in every bucket.
    if cohort.options.top_users and cohort.available:
        items = restore_ids(cohort.available.items.ids, cohort.available.id_type)
        items = items.take(cohort.places_in_available(rows.items) - 1)
    else:
        items = restore_ids(cohort.encoders.items.ids, cohort.layout.item_type(schema)).take(
            rows.items - 1
        )
    users = restore_ids(cohort.users.ids, schema.field(cohort.layout.user).type).take(
        rows.users - 1
    )
    table = pa.table({cohort.columns.user_id: users, cohort.columns.item_id: items})
    return table.rename_columns(kept_names(table.schema, cohort.columns, cohort.options))
