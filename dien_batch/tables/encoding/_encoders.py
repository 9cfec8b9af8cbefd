"""All that turns a user's tables into a model's inputs. Runs and bundles both store it."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._config import Columns, Recipe, Settings, TaskName
from dien_batch._errors import DienError
from dien_batch._mapping import to_npy, view_npy
from dien_batch.tables.columns._ids import canonical_ids
from dien_batch.tables.columns._labels import CLICK_COLUMNS
from dien_batch.tables.columns._schemas import feature_column, find_column, require_column
from dien_batch.tables.columns._times import Clock, TimeUnit
from dien_batch.tables.columns._types import empty_table, plain_type
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.encoding._fields import Field, FieldSpec
from dien_batch.tables.encoding._inputs import (
    Input,
    Shape,
    declare_inputs,
    declare_outputs,
)
from dien_batch.tables.encoding._item_values import values_to_parquet
from dien_batch.tables.events._durations import Timing, gaps_between
from dien_batch.tables.events._histories import Histories
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.parquet._memory import Table

HISTORY = "history"
"""Among the unknown rates, that of the events' items."""
LASTING_ITEMS = "lasting_items"
"""Among them too, the share of the latest events whose item is from the log's first half."""
_LASTING_SHARE = 0.25  # news has 0.01, and music, films and shops mostly have 0.45 or more
RAREST_USUAL_RATE = 0.02
_GROUPS = "profile", "context", "event"
_RETIRED, _COLD = "retired-items.npy", "cold-items.parquet"
_EVENT_SAMPLE, _ITEM_TYPE = "event-sample.npy", "item-type.parquet"
_ITEM_VALUES = "item-values.parquet"


class Action(Settings):
    """A value of an event field that is counted apart, such as a click."""

    field: int
    index: int
    usual_rate: float
    """Among training's latest events, and at least `RAREST_USUAL_RATE`."""


class Description(Settings):
    """What the manifests of a run and of a bundle both say. The keys are fields of `Encoders`."""

    task: TaskName
    profile_fields: list[FieldSpec]
    context_fields: list[FieldSpec]
    event_fields: list[FieldSpec]
    timing: Timing | None
    signals: dict[str, int]
    actions: tuple[Action, ...]
    labels: tuple[str, ...]
    scored_every: float
    baseline: tuple[float, ...]
    unknown_rates: dict[str, float]
    basket_size: float
    usual_wait: float | None
    blend_size: int
    has_comeback: bool
    reads_only_clicks: bool = False
    recipe: Recipe


@dataclass(frozen=True)
class Encoders:
    """A model's vocabularies and column names: how to read tables for it."""

    columns: Columns
    """The names used in training, which are the defaults in scoring."""
    max_history: int
    items: Vocabulary
    profile: list[Field]
    context: list[Field]
    task: TaskName = "click"
    event: Sequence[Field] = ()
    timing: Timing | None = None
    """None if the model does not see time."""
    unknown_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """As training saw them, under the names of `count_unknown`."""
    signals: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Their names in order, each with its number of columns."""
    actions: Sequence[Action] = ()
    item_features: Sequence[Indices] = ()
    """For each item field that signals match against the history, [items.size, slots]."""
    labels: Sequence[str] = ()
    """The columns that a model learned from impressions."""
    scored_every: float = 0
    """In seconds, the period of the jobs that it was trained for. 0 is for exact histories."""
    baseline: Sequence[float] = ()
    """A logistic regression of the first label on the signals alone: its weights, then its bias."""
    retired: Indices = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    """Placeholders, and items that have left the catalog. Histories hold them, and no list."""
    basket_size: float = 1
    """The mean events of a basket in a next-item model's log. At 1, equal times are a sequence."""
    usual_wait: float | None = None
    """Only of a model stored in format 3: how long users had been away when a list was made."""
    blend_size: int = 48
    has_comeback: bool = False
    """With `blend_size`, the shape of a next-item model's blend."""
    reads_only_clicks: bool = False
    """Whether its log surely had no unclicked impressions, so that no later one may."""
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    cold_items: int = 0
    """The last so many `items` came with a refresh. The network takes them as the unknown one."""
    event_sample: Indices = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    """Of `sample_events`. Empty if the model did not record one."""
    item_type: pa.DataType | None = None
    """That of the user's item ids, if the model recorded it."""
    item_values: pa.Table | None = None
    """Of `item_values`, if the model has such features and recorded them."""

    @property
    def embedded_items(self) -> int:
        """The rows of the network's table of items, the unknown one included."""
        return self.items.size - self.cold_items

    def with_cold_items(self, ids: pa.Array) -> "Encoders":
        items = self.items.extended(ids)[0]
        added = items.size - self.items.size
        features = [np.pad(codes, [(0, added), (0, 0)]) for codes in self.item_features]
        return dataclasses.replace(
            self, items=items, cold_items=self.cold_items + added, item_features=features
        )

    def clock(self, unit: TimeUnit | None, zone: str | None) -> Clock:
        """From a command's flags, and else from those of training."""
        return Clock(unit or self.recipe.time_unit, zone or self.recipe.time_zone)

    @property
    def event_columns(self) -> list[str]:
        return [field.spec.name for field in self.event]

    @property
    def filters_clicks(self) -> bool:
        """Whether it keeps a log's clicks itself. Only a model that learned labels trusts them."""
        return self.reads_only_clicks and bool(self.labels)

    @property
    def items_last(self) -> bool | None:
        """Whether a good part of training's latest events were of items from its first half."""
        share = self.unknown_rates.get(LASTING_ITEMS)
        return None if share is None else share >= _LASTING_SHARE

    @property
    def label_of_events(self) -> str:
        """The event feature that holds the first label, if the model's log was of impressions."""
        wanted = [label.casefold() for label in self.labels[:1]]
        return next((name for name in self.event_columns if name.casefold() in wanted), "")

    def layout(self, schema: pa.Schema, columns: Columns, role: str) -> EventColumns:
        """Where a table has the model's events, and what tells which of them are positives."""
        weighted = [name for name in self.recipe.target_weights if find_column(schema, name)]
        layout = EventColumns.find(schema, columns, role, [*self.event_columns, *weighted])
        if self.filters_clicks and (of_clicks := layout.of_clicks(schema, columns.label)).clicked:
            return of_clicks
        if self.reads_only_clicks:
            return layout.expecting_clicks(schema, [columns.label, *CLICK_COLUMNS])
        # Zeros under the label's name in training's events would have become a feature.
        had_no_labels = self.task == "click" and self.signals and not self.event
        return layout.expecting_clicks(schema, [columns.label] if had_no_labels else [])

    @property
    def profile_starts(self) -> Indices:
        """[fields + 1]: each field's first slot in a profile, which says whether it is known."""
        return np.cumsum([0, *(field.spec.slots for field in self.profile)])

    @property
    def signal_columns(self) -> list[str]:
        return [name for name, width in self.signals.items() for _ in range(width)]

    @property
    def inputs(self) -> list[Input]:
        return declare_inputs(
            self.embedded_items,
            [field.size for field in self.profile for _ in range(field.spec.slots)],
            [field.size for field in self.context],
            [field.size for field in self.event],
            self.timing,
            len(self.signal_columns),
        )

    @property
    def outputs(self) -> dict[str, Shape]:
        return declare_outputs(self.task, len(self.labels))

    @property
    def has_baskets(self) -> bool:
        return self.basket_size > 1

    def index(self, histories: Histories) -> Histories:
        """The histories as the model reads them: by its catalog, and in baskets if it has any."""
        return dataclasses.replace(histories.indexed_by(self.items), has_baskets=self.has_baskets)

    def encode_events(self, histories: Histories) -> dict[str, np.ndarray]:
        """`Rows.events`, from histories that are indexed by the catalog."""
        events: dict[str, np.ndarray] = {"item": histories.events}
        if self.event:
            events["features"] = encode_rows(self.event, pa.table(histories.extras), "histories")
        if self.actions:
            events["actions"] = self._has_actions(events["features"])
        if self.timing:
            unknown = np.full(len(histories.events), np.nan)
            events["time"] = self.timing.read(histories.times) if histories.times else unknown
            events["gap"] = self.timing.buckets(gaps_between(events["time"], histories))
        return events

    def encode_actions(self, extras: pa.Table) -> Mask:
        """[events, actions]"""
        return self._has_actions(encode_rows(self.event, extras, "events"))

    def _has_actions(self, features: Indices) -> Mask:
        fields, indices = zip(*((each.field, each.index) for each in self.actions), strict=True)
        return features[:, fields] == indices

    def count_unknown(self, **codes: Indices) -> dict[str, tuple[int, int]]:
        """From a group's [rows, fields], each field's unknown values and all its values."""
        return {
            f"{group}.{field.spec.name}": (int(np.count_nonzero(column == UNKNOWN)), len(column))
            for group, values in codes.items()
            for field, column in zip(getattr(self, group), values.T, strict=True)
        }

    def describe(self) -> dict[str, object]:
        """The keys of a `Description`."""
        specs = {
            f"{group}_fields": [each.spec for each in getattr(self, group)] for group in _GROUPS
        }
        return specs | {key: getattr(self, key) for key in Description.model_fields.keys() - specs}

    def to_files(self) -> dict[str, bytes]:
        ids, count = self.items.ids, self.embedded_items - 1
        files = {"items.parquet": Vocabulary(ids[:count]).to_parquet()}
        if self.cold_items:
            files[_COLD] = Vocabulary(ids[count:]).to_parquet()
        for group in _GROUPS:
            files |= fields_to_files(group, getattr(self, group))
        arrays = {f"item-features-{i}.npy": codes for i, codes in enumerate(self.item_features)}
        for name, array in (
            arrays | ({_RETIRED: self.retired} if len(self.retired) else {})
        ).items():
            np.save(stream := io.BytesIO(), array.astype(np.int32))
            files[name] = stream.getvalue()
        if len(self.event_sample):
            files[_EVENT_SAMPLE] = to_npy(self.event_sample)
        if self.item_type is not None:
            no_ids = empty_table(pa.schema({"item_id": self.item_type}))
            pq.write_table(no_ids, stream := io.BytesIO())
            files[_ITEM_TYPE] = stream.getvalue()
        if self.item_values is not None:
            files[_ITEM_VALUES] = values_to_parquet(self.item_values)
        return files

    @classmethod
    def from_files(
        cls, files: Mapping[str, bytes], stored: Description, columns: Columns, max_history: int
    ) -> "Encoders":
        values = {key: getattr(stored, key) for key in Description.model_fields}
        for group in _GROUPS:
            values[group] = fields_from_files(group, values.pop(f"{group}_fields"), files)
        features = sum(name.startswith("item-features-") for name in files)
        values["item_features"] = [
            np.load(io.BytesIO(files[f"item-features-{i}.npy"])) for i in range(features)
        ]
        if _RETIRED in files:
            values["retired"] = np.load(io.BytesIO(files[_RETIRED]))
        if _EVENT_SAMPLE in files:
            values["event_sample"] = view_npy(files[_EVENT_SAMPLE])
        if _ITEM_VALUES in files:
            values["item_values"] = pq.read_table(pa.BufferReader(files[_ITEM_VALUES]))
        if _ITEM_TYPE in files:
            values["item_type"] = pq.read_schema(pa.BufferReader(files[_ITEM_TYPE])).types[0]
        items = Vocabulary.from_parquet(files["items.parquet"])
        if _COLD in files:
            cold = Vocabulary.from_parquet(files[_COLD]).ids
            items, values["cold_items"] = Vocabulary(pa.concat_arrays([items.ids, cold])), len(cold)
        return cls(columns, max_history, items, **values)


def fields_to_files(group: str, fields: Sequence[Field]) -> dict[str, bytes]:
    # Numbered, because a column's name need not be a safe file name.
    return {f"{group}-{i}.parquet": field.values.to_parquet() for i, field in enumerate(fields)}


def fields_from_files(
    group: str, specs: Sequence[FieldSpec], files: Mapping[str, bytes]
) -> list[Field]:
    return [
        Field(spec, Vocabulary.from_parquet(files[f"{group}-{i}.parquet"]))
        for i, spec in enumerate(specs)
    ]


def encode_rows(fields: Sequence[Field], table: pa.Table, role: str) -> Indices:
    """[rows, fields], for fields of one slot each."""
    codes = [
        field.encode(table[feature_column(table.schema, field.spec.name, role)]) for field in fields
    ]
    return np.hstack([np.empty((len(table), 0), np.int64), *codes])


@dataclass(frozen=True)
class KeyedTable:
    """The item table or the user table: features by id."""

    role: str
    ids: pa.Array
    """Canonical, one for each row."""
    rows: pa.Table
    id_type: pa.DataType | None = None
    """As the user gave the ids."""

    @classmethod
    def read(cls, table: pa.Table, columns: Columns, key: str, role: str) -> "KeyedTable":
        name = require_column(table.schema, getattr(columns, key), key, role)
        ids = canonical_ids(table[name], name)
        return cls(role, ids, table.drop_columns([name]), plain_type(table[name].type))

    @classmethod
    def of_items(cls, source: Table, columns: Columns, fields: Sequence[Field]) -> "KeyedTable":
        """A newer item table, with just the columns of a model's fields."""
        features = [field.spec.name for field in fields if field.spec.kind != "id"]
        names = [require_column(source.schema, columns.item_id, "item_id", source.role)]
        names += [feature_column(source.schema, name, source.role) for name in features]
        return cls.read(source.select(names).read(), columns, "item_id", source.role)

    def encode(self, field: Field, wanted: Vocabulary) -> Indices:
        """[wanted.size, slots]: the field of each wanted id; unknown for those without a row."""
        return self.by_id(field.spec.name, field.encode(self._column(field)), wanted)

    def vectors(self, field: Field, wanted: Vocabulary) -> np.ndarray:
        """[wanted.size, width]: each wanted id's pretrained vector; zeros for those without."""
        return self.by_id(field.spec.name, field.vectors(self._column(field)), wanted)

    def _column(self, field: Field) -> pa.ChunkedArray:
        return self.rows[feature_column(self.rows.schema, field.spec.name, self.role)]

    def by_id(self, column: str, codes: np.ndarray, wanted: Vocabulary) -> np.ndarray:
        """[wanted.size, slots], from a column's `codes` [rows, slots]."""
        owners = wanted.encode(self.ids)
        by_id = np.full((wanted.size, codes.shape[1]), UNKNOWN, codes.dtype)
        by_id[owners] = codes
        conflicts = np.flatnonzero((by_id[owners] != codes).any(axis=1) & (owners != UNKNOWN))
        if len(conflicts):
            example = self.ids[conflicts[0]].as_py().decode(errors="replace")
            raise DienError(
                f"The {self.role} table has several rows for {example!r} that differ in "
                f"{column!r}. Keep one row for each id."
            )
        by_id[UNKNOWN] = UNKNOWN
        return by_id


def encode_keyed(
    fields: Sequence[Field], table: KeyedTable | None, wanted: Vocabulary
) -> list[Indices]:
    """For each field, [wanted.size, slots]. An id field needs no table."""
    return [
        table.encode(field, wanted)
        if table and field.spec.kind != "id"
        else wanted.translation_to(field.values)[:, None]
        for field in fields
    ]


def encode_profiles(
    fields: Sequence[Field], table: KeyedTable | None, users: Vocabulary
) -> Indices:
    """[users.size, slots of all fields]"""
    needed = [field.spec.name for field in fields if field.spec.kind != "id"]
    if needed and table is None:
        raise DienError(f"The model uses the profile features {', '.join(needed)}. Give --users.")
    slots = (
        np.pad(codes, [(0, 0), (0, field.spec.slots)])[:, : field.spec.slots]
        for field, codes in zip(fields, encode_keyed(fields, table, users), strict=True)
    )
    return np.hstack([np.empty((users.size, 0), np.int64), *slots])
