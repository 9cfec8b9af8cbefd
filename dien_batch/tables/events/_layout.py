"""Finds the columns of events, in a table with a row per event or with a list per user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.tables.columns._schemas import feature_column, find_column, require_column
from dien_batch.tables.columns._types import is_list, list_lengths


@dataclass(frozen=True)
class EventColumns:
    """The names of the columns that hold one table's events, as that table spells them."""

    role: str
    """What messages call the table."""
    user: str
    item: str
    time: str | None
    """None for lists of items that have no list of times beside them."""
    tiebreak: str | None = None
    extras: tuple[str, ...] = ()
    """Further columns to keep for each event."""
    in_lists: bool = False
    """Whether a row is a user, whose other columns are parallel lists."""
    clicked: str | None = None
    """A column of labels, if only the rows where it is 1 are events."""
    must_be_clicked: tuple[str, ...] = ()
    """Columns of labels among the extras, which should be 1 throughout."""

    @classmethod
    def find(
        cls, schema: pa.Schema, columns: Columns, role: str, extras: Sequence[str] = ()
    ) -> "EventColumns":
        user = require_column(schema, columns.user_id, "user_id", role)
        lists = _list_of_items(schema, columns)
        if lists is None:
            item = require_column(schema, columns.item_id, "item_id", role)
            time: str | None = require_column(schema, columns.timestamp, "timestamp", role)
            ties = columns.tiebreak and require_column(schema, columns.tiebreak, "tiebreak", role)
            return cls(role, user, item, time, ties, _feature_columns(schema, extras, role))
        extras = _feature_columns(schema, extras, role)
        for name in (lists, *extras):
            if not is_list(schema.field(name).type):
                raise DienError(
                    f"Column {name!r} of the {role} table holds {schema.field(name).type}. "
                    "Store it as a list with an entry for each event, or give one row per event."
                )
        time = find_column(schema, columns.timestamp)
        time = time if time and is_list(schema.field(time).type) else None
        return cls(role, user, lists, time, extras=extras, in_lists=True)

    def of_clicks(self, schema: pa.Schema, label: str) -> "EventColumns":
        """A layout that drops unclicked impressions, if the table has the column `label`."""
        return replace(self, clicked=self._per_event(schema, label))

    def expecting_clicks(self, schema: pa.Schema, labels: Sequence[str]) -> "EventColumns":
        """A layout that also reads these label columns, to check that no event is unclicked."""
        found = filter(None, (self._per_event(schema, label) for label in labels))
        names = tuple(name for name in dict.fromkeys(found) if name not in self.names)
        return replace(self, extras=(*self.extras, *names), must_be_clicked=names)

    def _per_event(self, schema: pa.Schema, label: str) -> str | None:
        """The table's spelling of a column, if it has one value for each event."""
        name = find_column(schema, label)
        return name if name and is_list(schema.field(name).type) == self.in_lists else None

    @property
    def names(self) -> list[str]:
        """The columns to read: the user's, the item's, and then the others."""
        names = self.user, self.item, self.time, self.tiebreak, *self.extras, self.clicked
        return [name for name in names if name]

    def item_type(self, schema: pa.Schema) -> pa.DataType:
        dtype = schema.field(self.item).type
        return dtype.value_type if self.in_lists else dtype

    def count(self, table: pa.Table) -> int:
        """How many events a table holds."""
        return int(list_lengths(table[self.item]).sum()) if self.in_lists else len(table)

    @property
    def time_name(self) -> str:
        return f"column {self.time!r} of the {self.role} table"


def _list_of_items(schema: pa.Schema, columns: Columns) -> str | None:
    """The column that holds each user's items, unless the table has one row per event."""
    history, item = find_column(schema, columns.history), find_column(schema, columns.item_id)
    has_rows = item and find_column(schema, columns.timestamp)
    was_named = columns.history != Columns().history
    if history and (was_named or not has_rows):
        return history
    return item if item and is_list(schema.field(item).type) else None


def _feature_columns(schema: pa.Schema, names: Sequence[str], role: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(feature_column(schema, name, role) for name in names))
