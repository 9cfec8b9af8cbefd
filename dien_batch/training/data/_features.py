"""Learning a field from each feature column."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Features
from dien_batch._errors import DienError, did_you_mean
from dien_batch.tables import (
    ITEM_KINDS,
    UNKNOWN,
    Field,
    Floats,
    Histories,
    Indices,
    KeyedTable,
    Vocabulary,
    canonical_ids,
    feature_column,
    kind_of,
    readable,
)


class FieldLearner:
    """Fits a field to each feature column, under the config's [features]."""

    def __init__(self, settings: Features) -> None:
        self._settings = settings

    def id_field(self, name: str, ids: Vocabulary, counts: Indices) -> Field:
        field = Field.fit(name, "id", pa.chunked_array([ids.ids]), counts[1:], self._settings)
        if field.size == 1:
            raise DienError(
                f"No {name} occurs min_count = {self._settings.min_count} times. Lower it."
            )
        return field

    def keyed_fields(
        self, table: KeyedTable | None, ids: Vocabulary, counts: Indices
    ) -> list[Field]:
        if table is None:
            return []
        owners = ids.encode(table.ids)
        if (owners == UNKNOWN).all():
            raise DienError(
                f"No id of the {table.role} table occurs in the training data. "
                "Check that it is the right table, and that ids are spelled alike."
            )
        # A repeated row must not count twice.
        row_counts = np.zeros(len(owners), np.int64)
        distinct, first_rows = np.unique(owners, return_index=True)
        row_counts[first_rows] = counts[distinct]
        return self.fields(table.rows, row_counts)

    def fields(self, table: pa.Table, counts: Indices) -> list[Field]:
        return [
            Field.fit(
                name,
                kind_of(name, table[name], self._settings),
                table[name],
                counts,
                self._settings,
            )
            for name in table.column_names
        ]

    def check(self, fields: Sequence[Field], not_of_items: Sequence[Field]) -> None:
        names = [field.spec.name.casefold() for field in fields]
        for name in (*self._settings.numeric, *self._settings.categorical):
            if name.casefold() not in names:
                raise DienError(
                    f"[features] names {name!r}, which is no feature.{did_you_mean(name, names)}"
                )
        for field in not_of_items:
            if field.spec.kind in ITEM_KINDS:
                raise DienError(
                    f"Feature {field.spec.name!r} holds lists or prose, as only item features may. "
                    "List the features to use under [features] in a --config file."
                )


def grow_fields(group: str, earlier: Sequence[Field], fields: Sequence[Field]) -> list[Field]:
    first = 1 if group == "item" else 0  # the item id may have a new name
    before, now = (
        [f"{field.spec.name.casefold()} ({field.spec.kind})" for field in side[first:]]
        for side in (earlier, fields)
    )
    if before != now:
        raise DienError(
            f"The run given as --init has the {group} features {before}, but these tables give "
            f"{now}. Give the same features, or train without --init."
        )
    return [old.grown(new) for old, new in zip(earlier, fields, strict=True)]


def with_items_of_events(
    table: KeyedTable | None, histories: Histories, names: Sequence[str]
) -> KeyedTable | None:
    """The item table, with each item's latest value in some columns of the events."""
    if not names:
        return table
    missing = histories.items.ids
    if table:
        missing = missing.filter(pc.invert(pc.is_in(missing, table.ids)))
    ids = pa.concat_arrays([table.ids, missing]) if table else missing
    columns = {}
    if table:
        rows = pa.array(np.arange(len(ids)), mask=np.arange(len(ids)) >= len(table.ids))
        columns = {name: table.rows[name].take(rows) for name in table.rows.column_names}

    by_time = np.arange(len(histories.events))
    if histories.times:
        by_time = np.argsort(histories.times.floats(), kind="stable")
    for name in names:
        values = histories.extras[name]
        filled = by_time[~values.is_null(nan_is_null=True).to_numpy()[by_time]]
        latest = np.full(histories.items.size, -1)
        np.maximum.at(latest, histories.events[filled], np.arange(len(filled)))
        places = latest[histories.items.encode(ids)]
        columns[name] = values.take(pa.array(np.append(filled, 0)[places], mask=places < 0))
    in_order = sorted(columns, key=str.casefold)
    return KeyedTable("items", ids, pa.table({name: columns[name] for name in in_order}))


def target_weights(histories: Histories, settings: Mapping[str, Mapping[str, float]]) -> Floats:
    """[events]: the product of the weights that the settings give to each event's values."""
    weights, extras = np.ones(len(histories.events), np.float32), pa.table(histories.extras)
    for name, by_value in settings.items():
        column = extras[feature_column(extras.schema, name, "events")]
        field = Field.fit(name, "category", column, np.ones(len(column), np.int64), Features())
        of_index = np.ones(field.size, np.float32)
        for value, weight in by_value.items():
            text = {"true": "1", "false": "0"}.get(value) if column.type == pa.bool_() else None
            index = field.values.encode(canonical_ids(pa.array([text or value]), name))[0]
            if index == UNKNOWN:
                known = list(map(str, readable(field.values.ids[:20]).to_pylist()))
                raise DienError(
                    f"target_weights names {value!r}, which no event has in {name!r}."
                    f"{did_you_mean(value, known)} It has {', '.join(known)}."
                )
            of_index[index] = weight
        weights *= of_index[field.encode(column)[:, 0]]
    return weights
