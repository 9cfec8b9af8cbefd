"""--nested: one row for each list, as a key-value store takes it."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch.options import Options
from dien_batch.tables import find_column, plain_table


def nest_if_asked(lists: pa.Table, columns: Columns, options: Options) -> pa.Table:
    """`lists` has a row for each entry, in order of list and rank."""
    if not options.nested:
        return lists
    keys = [columns.item_id if options.top_users else columns.user_id, options.group_by]
    return nest(lists, [name for name in keys if name], columns.rank)


def nest(lists: pa.Table, keys: Sequence[str], rank: str) -> pa.Table:
    """The keys stay as they are, and every other column becomes a list in the order of rank."""
    lists, own = plain_table(lists), {find_column(lists.schema, key) for key in keys}
    firsts = np.flatnonzero(lists[rank].to_numpy() == 1)
    offsets = pa.array(np.append(firsts, len(lists)), pa.int32())
    return pa.table(
        {
            name: column.take(firsts)
            if name in own
            else pa.ListArray.from_arrays(offsets, column.combine_chunks())
            for name, column in zip(lists.column_names, lists.columns, strict=True)
        }
    )
