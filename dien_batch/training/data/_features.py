"""Learning a field from each feature column."""

import logging
from collections.abc import Mapping, Sequence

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

# The share of rows with a value of their own, above which a column only names its rows. Items get
# more room: a rare author is no secret, and may have a new item tomorrow.
_MAX_OWN_VALUES = {"users": 0.5, "items": 0.9}
_FEW_OWN_VALUES = 10
_MOST_CHANGES = 0.1
_log = logging.getLogger(__name__)


class FieldLearner:
    """Fits a field to each feature column, under the config's [features].

    A feature of the `earlier` run stays one, and keeps its kind.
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
        fields = (self._keyed_field(table, name, row_counts) for name in table.rows.column_names)
        found = [field for field in fields if field]
        if table.role == "users":  # the graph takes their lists, so those need one width
            found = [field.with_slots(table.rows[field.spec.name]) for field in found]
        return found

    def log_field(self, name: str, column: pa.ChunkedArray) -> Field:
        """Of a column of the events or of the samples, which may be of any length."""
        some = _some_values(column)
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
        """None for a column that nobody listed, and that only names its rows."""
        settings, role, column = self._settings, table.role, table.rows[name]
        kind = self._kind(role, name, column)
        if kind not in ("category", "list") or is_listed(name, settings.categorical):
            return Field.fit(name, kind, column, counts, settings)
        if role == "items" and is_prose(column):
            _log.info(f"{name!r} looks like prose. To learn from its words, list it as `text`.")

        listed = settings.item if role == "items" else settings.user
        if not is_listed(name, listed) and (role, name.casefold()) not in self._earlier_kinds:
            rows, share = _own_values(column, table.ids, name)
            if len(rows) >= _FEW_OWN_VALUES and share > _MAX_OWN_VALUES[role]:
                _log.info(
                    f"Not using {name!r} of the {role} table: most of its values occur once, so "
                    "it says no more than the id."
                )
                return None
            if len(rows) >= _FEW_OWN_VALUES and role == "users":  # each may name its person
                counts = counts.copy()
                counts[rows] = 0
        return Field.fit(name, kind, column, counts, settings)

    def check(
        self, of_items: Sequence[Field], of_users: Sequence[Field], others: Sequence[Field]
    ) -> None:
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


def _some_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A sample of a long column's values, however few it has, and a null if it has any."""
    step = sample_step(len(column) - column.null_count)
    values = [x for part in slices(len(column)) for x in column[part].drop_null()[::step].chunks]
    return pa.chunked_array([*values, pa.nulls(min(column.null_count, 1), column.type)])


def _fit_categories(name: str, column: pa.ChunkedArray, settings: Features) -> Field:
    """`Field.fit`, from the counts of each part's distinct values."""
    counted = pa.table({"values": pa.array([], pa.large_binary()), "counts": np.empty(0, np.int64)})
    for part in slices(len(column)):
        own = pa.Table.from_struct_array(feature_categories(column[part], name).value_counts())
        both = pa.concat_tables([counted, own]).group_by("values", use_threads=False)
        counted = both.aggregate([("counts", "sum")]).rename_columns(counted.column_names)
    return Field.fit(name, "category", counted["values"], counted["counts"].to_numpy(), settings)


def _own_values(column: pa.ChunkedArray, ids: pa.Array, name: str) -> tuple[Indices, float]:
    """The rows with a value that no other id has, and the share of such values among all.

    The commonest value is not among all, since it may be a filler such as "unknown".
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

    for name in names:
        places = _latest_with_value(histories, name)[histories.items.encode(ids)]
        values = take_in_parts(histories.extras[name], places.clip(min=0))
        columns[name] = values.take(pa.array(np.arange(len(ids)), mask=places < 0))
    in_order = sorted(columns, key=str.casefold)
    return KeyedTable("items", ids, pa.table({name: columns[name] for name in in_order}))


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
    """An item's latest value of a running figure, such as its click rate, holds earlier answers."""
    step = sample_step(len(histories.events))
    for name in (x for x in names if not pa.types.is_nested(histories.extras[x].type)):
        # All the events of some items, since a sample of events would skip the steady stretches.
        events = np.concatenate(list(where(x % step == 0 for x in parts(histories.events))))
        times = histories.times.take(events).floats() if histories.times else events
        events = events[np.lexsort((times, histories.events[events]))]
        values = take_in_parts(histories.extras[name], events)
        is_same_item = np.diff(histories.events[events]) == 0
        numbers = number_values(values, name)
        pairs = is_same_item & (numbers[1:] != UNKNOWN) & (numbers[:-1] != UNKNOWN)
        share = (np.diff(numbers)[pairs] != 0).sum() / max(pairs.sum(), 1)
        if share > _MOST_CHANGES:
            raise DienError(
                f"{name!r} changes between {share:.0%} of an item's events, so its latest value "
                "would tell earlier samples of their future. List it as `context`, and not `item`."
            )


def check_target_weights(
    histories: ShardedHistories, settings: Mapping[str, Mapping[str, float]]
) -> None:
    """A value that no event has is most likely misspelled."""
    extras = pa.table(histories.extras)
    for name, by_value in settings.items():
        field = _fit_categories(
            name, extras[feature_column(extras.schema, name, "events")], Features()
        )
        codes = field.encode(pa.chunked_array([list(by_value)], pa.string()))[:, 0]
        for value in (
            value for value, code in zip(by_value, codes, strict=True) if code == UNKNOWN
        ):
            known = list(map(str, readable(field.values.ids[:20]).to_pylist()))
            raise DienError(
                f"target_weights names {value!r}, which no event has in {name!r}."
                f"{did_you_mean(value, known)} It has {', '.join(known)}."
            )
