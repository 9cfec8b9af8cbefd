"""A log of events before it is sorted, and the packed form in which the job shuffles it.

Events are held in *runs*: consecutive events of one user, whose id is then stored only once. Each
row of the table is a run, until `by_user` joins them.

    item      7 3 9 | 7 | 2 2
    users     ann     bo  ann
    lengths   3       1   2
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._groups import grouping_order
from dien_batch.tables.columns._ids import canonical_ids, example_ids, hash_ids
from dien_batch.tables.columns._types import list_lengths, plain_column
from dien_batch.tables.columns._vocabulary import Indices, Vocabulary
from dien_batch.tables.events._layout import EventColumns

_NEW_ITEM = -1


@dataclass(frozen=True)
class Events:
    """Events in the order of their table, including those that lack a user, an item or a time."""

    layout: EventColumns
    schema: pa.Schema
    """The schema of the table that they came from."""
    users: pa.Array
    """[runs]: canonical ids."""
    lengths: Indices
    """[runs]: the number of events in each."""
    items: Vocabulary
    item: Indices
    """[events]: indices into `items`."""
    columns: dict[str, pa.ChunkedArray]
    """[events]: the time, the tiebreak and the extras, as the table has them."""

    @classmethod
    def read(
        cls, table: pa.Table, layout: EventColumns, catalog: Vocabulary | None = None
    ) -> "Events":
        """With a `catalog`, items get its indices, and those that it lacks are numbered after."""
        users, lengths = canonical_ids(table[layout.user], layout.user), np.ones(len(table), int)
        columns = {name: table[name] for name in layout.names[1:]}
        if layout.in_lists:
            lengths = _equal_lengths(table, layout, users)
            columns = {name: pc.list_flatten(lists) for name, lists in columns.items()}
        ids = canonical_ids(columns[layout.item], layout.item)
        items, item = catalog.extended(ids) if catalog else Vocabulary.encoding(ids)
        others = {name: plain_column(columns[name]) for name in layout.names[2:]}
        return cls(layout, table.schema, users, lengths, items, item, others)

    @property
    def rows(self) -> int:
        """The number of rows in the table that they came from."""
        return len(self.users if self.layout.in_lists else self.item)

    def owners(self) -> tuple[Vocabulary, Indices]:
        """The users, and the index of each event's user [events]."""
        users, runs = Vocabulary.encoding(self.users)
        if self.layout.in_lists:
            repeated = np.flatnonzero(np.bincount(runs[self.lengths > 0])[1:] > 1) + 1
            if len(repeated):
                raise DienError(
                    f"User {example_ids(users.decode(repeated), 1)} has more than one "
                    f"{self.layout.item!r} list, so the order of their events is unknown. Keep one "
                    "row per user, or give one row per event with a timestamp."
                )
        return users, np.repeat(runs, self.lengths)

    def by_user(self) -> "Events":
        """The same events with one run for each user. Call it right after `read`."""
        if self.layout.in_lists or len(self.users) == 0:  # two lists of a user must stay two
            return self
        # Users are sorted by 24 bits of their hashes. A collision only makes some more runs.
        order = grouping_order(hash_ids(self.users) >> np.uint64(40))
        users = _fixed_width(self.users).take(order)
        differs = pc.not_equal(users[1:], users[:-1]).fill_null(True)
        firsts = np.flatnonzero(np.append(True, differs.to_numpy(zero_copy_only=False)))
        return replace(
            self,
            users=users.take(firsts).cast(self.users.type),
            lengths=np.diff(firsts, append=len(order)),
            item=self.item.take(order),
            columns={name: column.take(order) for name, column in self.columns.items()},
        )

    def pack(self, catalog: Vocabulary) -> pa.Table:
        """A table with a row for each run. Items are indices, or ids if the catalog lacks them."""
        offsets = np.append(0, self.lengths.cumsum())
        new = np.flatnonzero(self.item >= catalog.size)
        item = self.item.astype(np.int32)
        item[new] = _NEW_ITEM
        fields = [pa.array(item), *(column.combine_chunks() for column in self.columns.values())]
        events = pa.StructArray.from_arrays(fields, list(map(str, range(len(fields)))))
        new_items = self.items.decode(self.item[new])
        return pa.table(
            {
                "user": self.users,
                "events": pa.ListArray.from_arrays(offsets, events),
                "new_items": pa.ListArray.from_arrays(np.searchsorted(new, offsets), new_items),
            }
        )

    @staticmethod
    def count(packed: pa.Table) -> int:
        """The number of events in a table from `pack`."""
        return int(list_lengths(packed["events"]).sum())

    @classmethod
    def unpack(
        cls, packed: pa.Table, layout: EventColumns, schema: pa.Schema, catalog: Vocabulary
    ) -> "Events":
        codes, *others = pc.list_flatten(packed["events"]).flatten()
        item = codes.to_numpy().astype(np.int64)
        items, new = catalog.extended(pc.list_flatten(packed["new_items"]).combine_chunks())
        item[item == _NEW_ITEM] = new
        users, lengths = packed["user"].combine_chunks(), list_lengths(packed["events"])
        columns = dict(zip(dict.fromkeys(layout.names[2:]), others, strict=True))
        return cls(layout, schema, users, lengths, items, item, columns)


def _fixed_width(ids: pa.Array) -> pa.Array:
    """Ids in a fixed-size type if all have one length, since those are far faster to gather."""
    shortest, longest = pc.min_max(pc.binary_length(ids)).as_py().values()
    return ids.cast(pa.binary(longest)) if longest and shortest == longest else ids


def _equal_lengths(table: pa.Table, layout: EventColumns, users: pa.Array) -> Indices:
    """The length of each user's lists, which must all be as long."""
    lengths = list_lengths(table[layout.item])
    for name in layout.names[2:]:
        if len(uneven := np.flatnonzero(list_lengths(table[name]) != lengths)):
            raise DienError(
                f"The lists {layout.item!r} and {name!r} of user "
                f"{example_ids(users.take(uneven), 1)} differ in length. "
                "Give each an entry for every event, with nulls for gaps."
            )
    return lengths
