"""The last step: a batch becomes an Arrow table, with ids in place of indices."""

import re

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import Encoders, Rows, find_column, restore_ids, with_types


def to_table(cohort: Cohort, batch: Batch) -> pa.Table:
    """The given columns, or else the pair's ids, and then the results."""
    if batch.given is None:
        table = _pairs(cohort, batch.rows)
    else:
        table = with_types(batch.given, batch.schema)
        table = table.rename_columns(_kept_names(cohort, table.schema))
    for key, column in batch.results.items():
        table = table.append_column(_name(cohort.columns, key), column)
    return table


def rejected_pairs(cohort: Cohort, rows: Rows, reason: str) -> pa.Table:
    """The table of rejected rows, for candidates that the job generated."""
    return _pairs(cohort, rows).append_column("reason", pa.repeat(reason, len(rows)))


def user_ids(cohort: Cohort, rows: Rows) -> pa.Array:
    """The rows' user ids, in the type that `--for-users` has, or else the histories."""
    users, places = np.unique(rows.users, return_inverse=True)
    return restore_ids(cohort.users.decode(users), cohort.user_type).take(places)


def score_keys(encoders: Encoders) -> list[str]:
    """The keys in `Batch.results` of the scores, one for each label."""
    return ["score", *(f"score_{label}" for label in encoders.spec.labels[1:])]


def _name(columns: Columns, key: str) -> str:
    column, underscore, label = key.partition("_")
    return getattr(columns, column) + underscore + label


def _kept_names(cohort: Cohort, schema: pa.Schema) -> list[str]:
    """The given columns' names in the output. Raises if a result would overwrite one.

    Candidates with a score and a rank are another model's lists, whose results stay beside the new
    ones as `previous_score` and so on.
    """
    columns, options, names = cohort.columns, cohort.options, schema.names
    if find_column(schema, columns.score) and find_column(schema, columns.rank):
        score, rank, why = map(re.escape, (columns.score, columns.rank, columns.explanation))
        is_result = re.compile(f"(previous_)*({score}(_.+)?|{rank}|{why})", re.IGNORECASE).fullmatch
        names = [f"previous_{name}" if is_result(name) else name for name in names]
    taken = {name.casefold(): name for name in names}
    ranked = options.top_k or options.top_users
    keys = score_keys(cohort.encoders) + ["rank"] * bool(ranked)
    for key in keys + ["explanation"] * bool(options.explain):
        name = _name(columns, key)
        if name.casefold() in taken:
            raise DienError(
                f"The output would have two columns named {taken[name.casefold()]!r}. "
                f"Give the new one another name with --column {key.partition('_')[0]}=NAME."
            )
        taken[name.casefold()] = name
    return names


def _pairs(cohort: Cohort, rows: Rows) -> pa.Table:
    # The type is chosen from all items that may be listed, so that it is the same in every bucket.
    if cohort.options.top_users and cohort.available:
        items = cohort.available.items.restored(cohort.available.id_type)
        items = items.take(cohort.translate(cohort.items, rows.items, cohort.available.items) - 1)
    else:
        dtype = cohort.layout.item_type(cohort.log.schema)
        items = cohort.encoders.items.restored(dtype).take(rows.items - 1)
    table = pa.table(
        {cohort.columns.user_id: user_ids(cohort, rows), cohort.columns.item_id: items}
    )
    return table.rename_columns(_kept_names(cohort, table.schema))
