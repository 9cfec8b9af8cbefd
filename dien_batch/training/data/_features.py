"""Fitting a `Field`, which encodes a column's values as indices, to each feature column."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Features
from dien_batch._errors import DienError, did_you_mean
from dien_batch.runs import Run
from dien_batch.tables import (
    ITEM_KINDS,
    UNKNOWN,
    Field,
    Indices,
    KeyedTable,
    Kind,
    ShardedHistories,
    Vocabulary,
    feature_categories,
    feature_column,
    is_list,
    list_lengths,
    number_values,
    parts,
    plain_column,
    readable,
    sample_step,
    slices,
    take_in_parts,
    where,
)
from dien_batch.training.data._kinds import UnclearKindError, is_listed, is_prose, kind_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureSettings:
    """When a column is not fit to be a feature."""

    # A column is only another id if more than this share of its values are unique. Items get more
    # room than users: a rare author is no secret, and may have a new item tomorrow.
    unique_user_values: float = 0.5
    unique_item_values: float = 0.9
    enough_unique_rows: int = 10  # fewer say nothing about the column
    item_changes: float = 0.1  # an item feature may change between this share of its events


SETTINGS = FeatureSettings()


class FieldLearner:
    """Fits a field to each feature column, under the config's [features].

    A feature of the `earlier` run stays a feature, and keeps its kind.
    """

    def __init__(self, settings: Features, earlier: Run | None = None) -> None:
        self._settings, self._questions = settings, list[str]()
        groups: dict[str, Sequence[Field]] = {}
        if earlier:
            groups["items"], groups["users"] = earlier.catalog.fields, earlier.encoders.profile
            groups["log"] = [*earlier.encoders.context, *earlier.encoders.event]
        self._earlier_kinds = {
            (role, field.spec.name.casefold()): field.spec.kind
            for role, fields in groups.items()
            for field in fields
        }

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
        """For the items or users table. `counts` is how often training sees each of the `ids`."""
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
        fields = filter(
            None, (self._keyed_field(table, x, row_counts) for x in table.rows.column_names)
        )
        if table.role == "users":  # their lists are inputs of the graph, so they need a fixed width
            return [field.with_slots(table.rows[field.spec.name]) for field in fields]
        return list(fields)

    def log_field(self, name: str, column: pa.ChunkedArray) -> Field:
        """For a column of the events or samples, which may be too long to hold in memory."""
        # Sample the values that are not null, however few there are, and keep one null.
        step = sample_step(len(column) - column.null_count)
        values = [
            x for part in slices(len(column)) for x in column[part].drop_null()[::step].chunks
        ]
        some = pa.chunked_array([*values, pa.nulls(min(column.null_count, 1), column.type)])
        kind = self._kind("log", name, some)
        if kind == "category":
            return _fit_categories(name, column, self._settings)
        return Field.fit(name, kind, some, np.ones(len(some), np.int64), self._settings)

    def _kind(self, role: str, name: str, column: pa.ChunkedArray) -> Kind:
        earlier = self._earlier_kinds.get((role, name.casefold()))
        try:
            return kind_of(name, column, self._settings, earlier, role != "log")
        except UnclearKindError as question:  # `check` asks them all at once
            self._questions.append(str(question))
            return "list" if is_list(column.type) else "category"

    def _keyed_field(self, table: KeyedTable, name: str, counts: Indices) -> Field | None:
        """None for a column that the config does not list, and that is only another id."""
        settings, role, column = self._settings, table.role, table.rows[name]
        kind = self._kind(role, name, column)
        if kind not in ("category", "list") or is_listed(name, settings.categorical):
            return Field.fit(name, kind, column, counts, settings)
        if role == "items" and is_prose(column):
            _log.info(f"{name!r} looks like prose. To learn from its words, list it as `text`.")

        listed = settings.item if role == "items" else settings.user
        if not is_listed(name, listed) and (role, name.casefold()) not in self._earlier_kinds:
            rows, share = _unique_values(column, table.ids, name)
            most = SETTINGS.unique_item_values if role == "items" else SETTINGS.unique_user_values
            if len(rows) >= SETTINGS.enough_unique_rows and share > most:
                _log.info(
                    f"Not using {name!r} of the {role} table: most of its values occur once, so "
                    "it says no more than the id."
                )
                return None
            if len(rows) >= SETTINGS.enough_unique_rows and role == "users":
                counts = counts.copy()  # do not store a value that could identify one person
                counts[rows] = 0
        return Field.fit(name, kind, column, counts, settings)

    def check(
        self, of_items: Sequence[Field], of_users: Sequence[Field], others: Sequence[Field]
    ) -> None:
        """Refuse unclear kinds, names that are no features, and lists where none may be."""
        if self._questions:
            raise DienError(
                f"{' '.join(self._questions)} Name {'each' if self._questions[1:] else 'it'} as "
                "`numeric` or as `categorical` under [features] in a --config file."
            )
        names = [field.spec.name.casefold() for field in (*of_items, *of_users, *others)]
        for name in (*self._settings.numeric, *self._settings.categorical):
            if name.casefold() not in names:
                raise DienError(
                    f"[features] names {name!r}, which is no feature.{did_you_mean(name, names)}"
                )
        for field in (*(x for x in of_users if x.spec.kind != "list"), *others):
            if field.spec.kind in ITEM_KINDS:
                raise DienError(
                    f"Feature {field.spec.name!r} holds lists or prose. An item's feature may, and "
                    "a user's may be a list of categories. List the features to use under "
                    "[features] in a --config file."
                )


def _fit_categories(name: str, column: pa.ChunkedArray, settings: Features) -> Field:
    """`Field.fit` for a long column, whose distinct values are counted a part at a time."""
    counted = pa.table({"values": pa.array([], pa.large_binary()), "counts": np.empty(0, np.int64)})
    for part in slices(len(column)):
        new = pa.Table.from_struct_array(feature_categories(column[part], name).value_counts())
        both = pa.concat_tables([counted, new]).group_by("values", use_threads=False)
        counted = both.aggregate([("counts", "sum")]).rename_columns(counted.column_names)
    return Field.fit(name, "category", counted["values"], counted["counts"].to_numpy(), settings)


def _unique_values(column: pa.ChunkedArray, ids: pa.Array, name: str) -> tuple[Indices, float]:
    """The rows with a value that no other id has, and the share of such values.

    The share leaves out the commonest value, since it may be a filler such as "unknown".
    """
    column, rows = plain_column(column), np.arange(len(column))
    if is_list(column.type):
        rows = rows.repeat(list_lengths(column))
        column = pc.list_flatten(column)
    values, (owners, owner_of) = number_values(column, name), Vocabulary.encoding(ids)
    pairs = np.unique((values * owners.size + owner_of[rows])[values > 0])
    uses = np.bincount(pairs // owners.size, minlength=values.max(initial=0) + 1)
    return rows[uses[values] == 1], (uses == 1).sum() / max(uses.sum() - uses.max(), 1)


def grow_fields(group: str, earlier: Sequence[Field], fields: Sequence[Field]) -> list[Field]:
    """The fields of the run given as `--init`, extended by the values of the new `fields`."""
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
    table: KeyedTable | None, histories: ShardedHistories, names: Sequence[str]
) -> KeyedTable | None:
    """The items table, with each item's latest value in the events' columns `names` added."""
    if not names:
        return table
    ids, columns = histories.items.ids, {}
    if table:  # add a row of nulls for each item that only the events have
        ids = pa.concat_arrays([table.ids, ids.filter(pc.invert(pc.is_in(ids, table.ids)))])
        rows = pa.array(np.arange(len(ids)), mask=np.arange(len(ids)) >= len(table.ids))
        columns = {name: table.rows[name].take(rows) for name in table.rows.column_names}
    for name in names:
        places = _latest_with_value(histories, name)[histories.items.encode(ids)]
        values = take_in_parts(histories.extras[name], places.clip(min=0))
        columns[name] = values.take(pa.array(np.arange(len(ids)), mask=places < 0))
    return KeyedTable("items", ids, pa.table(columns).select(sorted(columns, key=str.casefold)))


def _latest_with_value(histories: ShardedHistories, name: str) -> Indices:
    """[items]: the position of each one's latest event with a value in that column, or -1."""
    positions, latest = np.full(histories.items.size, -1), np.full(histories.items.size, -np.inf)
    for own, span, _ in histories.shards():
        filled = np.flatnonzero(~own.extras[name].is_null(nan_is_null=True).to_numpy())
        items = own.events[filled]
        times = own.times.floats()[filled] if own.times else np.zeros(len(filled))
        np.maximum.at(latest, items, times)
        is_latest = times == latest[items]
        np.maximum.at(positions, items[is_latest], filled[is_latest] + span.start)
    return positions


def require_steady_items(histories: ShardedHistories, names: Sequence[str]) -> None:
    """Refuse a running figure, such as a click rate: its latest value leaks earlier labels."""
    step = sample_step(len(histories.events))
    for name in (x for x in names if not pa.types.is_nested(histories.extras[x].type)):
        # Take all the events of some items, so that neighbors are really consecutive.
        events = np.concatenate(list(where(x % step == 0 for x in parts(histories.events))))
        times = histories.times.take(events).floats() if histories.times else events
        events = events[np.lexsort((times, histories.events[events]))]
        values = take_in_parts(histories.extras[name], events)
        is_same_item = np.diff(histories.events[events]) == 0
        numbers = number_values(values, name)
        pairs = is_same_item & (numbers[1:] != UNKNOWN) & (numbers[:-1] != UNKNOWN)
        share = (np.diff(numbers)[pairs] != 0).sum() / max(pairs.sum(), 1)
        if share > SETTINGS.item_changes:
            raise DienError(
                f"{name!r} changes between {share:.0%} of an item's events, so its latest value "
                "would tell earlier samples of their future. List it as `context`, and not `item`."
            )


def check_target_weights(
    histories: ShardedHistories, settings: Mapping[str, Mapping[str, float]]
) -> None:
    """Refuse a value that no event has, since it is most likely misspelled."""
    extras = pa.table(histories.extras)
    for name, by_value in settings.items():
        column = extras[feature_column(extras.schema, name, "events")]
        field = _fit_categories(name, column, Features())
        codes = field.encode(pa.chunked_array([list(by_value)], pa.string()))[:, 0]
        if (codes == UNKNOWN).any():
            value = list(by_value)[codes.argmin()]
            known = list(map(str, readable(field.values.ids[:20]).to_pylist()))
            raise DienError(
                f"target_weights names {value!r}, which no event has in {name!r}."
                f"{did_you_mean(value, known)} It has {', '.join(known)}."
            )
