"""The items' own values of a model's features, which `--max-per` and `--boost` may name."""

import io
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dien_batch.tables.columns._schemas import feature_column
from dien_batch.tables.encoding._fields import Field, feature_categories, read_numbers

_ID = "dien_batch.id"


def item_values(
    fields: Sequence[Field], ids: pa.Array, rows: pa.Table, earlier: pa.Table | None = None
) -> pa.Table | None:
    """Canonical ids, and then each feature that is one value an item, as floats or as bytes.

    An item keeps its `earlier` values unless `ids` have it.
    """
    columns = {_ID: ids}
    for name, kind in ((field.spec.name, field.spec.kind) for field in fields):
        if kind in ("number", "category"):
            column = rows[feature_column(rows.schema, name, "items")]
            is_number = kind == "number"
            columns[name] = (read_numbers if is_number else feature_categories)(column, name)
    table = pa.table(columns)
    if earlier is not None:
        others = earlier.filter(pc.invert(pc.is_in(earlier[_ID], ids)))
        table = pa.concat_tables([table, others], promote_options="default")
    return table.filter(table[_ID].is_valid()).sort_by(_ID) if len(columns) > 1 else None


def values_to_parquet(values: pa.Table) -> bytes:
    pq.write_table(values, stream := io.BytesIO(), compression="zstd")
    return stream.getvalue()
