"""Reading behaviors from either form of table: one row per event, or one list per user."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.tables.columns._ids import canonical_ids, example_ids
from dien_batch.tables.columns._labels import read_labels
from dien_batch.tables.columns._schemas import feature_column, find_column, require_column
from dien_batch.tables.columns._times import Clock
from dien_batch.tables.columns._types import is_list, plain_column


@dataclass(frozen=True)
class EventColumns:
    """Where one table keeps its events, in the table's own spelling."""

    role: str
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

    @classmethod
    def find(
        cls, schema: pa.Schema, columns: Columns, role: str, extras: Sequence[str] = ()
    ) -> "EventColumns":
        user = require_column(schema, columns.user_id, "user_id", role)
        lists = _list_of_items(schema, columns)
        if lists is None:
            return cls(
                role,
                user,
                require_column(schema, columns.item_id, "item_id", role),
                require_column(schema, columns.timestamp, "timestamp", role),
                columns.tiebreak and require_column(schema, columns.tiebreak, "tiebreak", role),
                _feature_columns(schema, extras, role),
            )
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
        """Without the unclicked impressions. A table that has no labels is of clicks already."""
        name = find_column(schema, label)
        is_per_event = name and is_list(schema.field(name).type) == self.in_lists
        return replace(self, clicked=name) if is_per_event else self

    @property
    def names(self) -> list[str]:
        names = self.user, self.item, self.time, self.tiebreak, *self.extras, self.clicked
        return [name for name in names if name]

    def item_type(self, schema: pa.Schema) -> pa.DataType:
        dtype = schema.field(self.item).type
        return dtype.value_type if self.in_lists else dtype

    def count(self, table: pa.Table) -> int:
        """How many events a table holds."""
        return int(_list_lengths(table[self.item]).sum()) if self.in_lists else len(table)

    def read(self, table: pa.Table, clock: Clock) -> tuple[pa.Table, dict[str, pa.ChunkedArray]]:
        """One row per event: canonical `user` and `item`, `time`, maybe `tiebreak`; and the extras.

        In lists, an event's position breaks ties, and stands in for its time if it has none.
        """
        users = canonical_ids(table[self.user], self.user)
        columns = {name: table[name] for name in self.names[1:]}
        if self.in_lists:
            lengths = _list_lengths(table[self.item])
            self._check_lists(table, users, lengths)
            users = users.take(np.repeat(np.arange(len(table)), lengths))
            columns = {name: pc.list_flatten(lists) for name, lists in columns.items()}
        if self.clicked:
            is_click = read_labels(columns[self.clicked], self.clicked).fill_null(False).to_numpy()
            users = users.filter(is_click)
            columns = {name: plain_column(each).filter(is_click) for name, each in columns.items()}

        events = {"user": users, "item": canonical_ids(columns[self.item], self.item)}
        if self.time:
            events["time"] = clock.read(columns[self.time], self.time_name).values
        if self.in_lists:
            events["tiebreak" if self.time else "time"] = np.arange(len(users))
        elif self.tiebreak:
            events["tiebreak"] = plain_column(columns[self.tiebreak])
            if pa.types.is_nested(events["tiebreak"].type):
                raise DienError(f"Column {self.tiebreak!r} cannot be sorted. Use numbers or text.")
        return pa.table(events), {name: plain_column(columns[name]) for name in self.extras}

    @property
    def time_name(self) -> str:
        return f"column {self.time!r} of the {self.role} table"

    def _check_lists(self, table: pa.Table, users: pa.Array, lengths: np.ndarray) -> None:
        for name in self.names[2:]:
            if len(uneven := np.flatnonzero(_list_lengths(table[name]) != lengths)):
                raise DienError(
                    f"The lists {self.item!r} and {name!r} of user "
                    f"{example_ids(users.take(uneven), 1)} differ in length. "
                    "Give each an entry for every event, with nulls for gaps."
                )
        counts = users.filter(lengths > 0).drop_null().value_counts()
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        if len(repeated):
            raise DienError(
                f"User {example_ids(repeated, 1)} has more than one {self.item!r} list, so the "
                "order of their events is unknown. Keep one row per user, or give one row per "
                "event with a timestamp."
            )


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


def _list_lengths(lists: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
