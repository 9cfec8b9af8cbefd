"""Turns a user's tables into a model's inputs. Runs and bundles both store it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch.tables.columns._labels import CLICK_COLUMNS
from dien_batch.tables.columns._schemas import feature_column, find_column
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Mask, Vocabulary
from dien_batch.tables.encoding._fields import Field
from dien_batch.tables.encoding._inputs import Input, Shape, declare_inputs, declare_outputs
from dien_batch.tables.encoding._seen import SeenInTraining
from dien_batch.tables.encoding._spec import FeatureSpec
from dien_batch.tables.events._histories import Histories
from dien_batch.tables.events._layout import EventColumns
from dien_batch.tables.events._timing import gaps_between


@dataclass(frozen=True)
class Encoders:
    """A model's vocabularies, which encode the tables as its `spec` says."""

    spec: FeatureSpec
    items: Vocabulary
    profile: Sequence[Field] = ()
    context: Sequence[Field] = ()
    event: Sequence[Field] = ()
    """The features of a user, of a candidate's row, and of an event."""
    item_features: Sequence[Indices] = ()
    """For each item field that signals match against the history, [items.size, slots].
    These are at most 4 fields, those with the most values, with at most 4 slots each."""
    item_values: pa.Table | None = None
    """The result of `item_values`, if the model has such features and recorded them."""
    item_type: pa.DataType | None = None
    """The type of the user's item ids, if the model recorded it."""
    retired: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """Placeholders, and items that have left the catalog. They may be in histories, not lists."""
    cold_items: int = 0
    """How many of the last `items` came with a refresh. The network takes them as unknown."""
    seen: SeenInTraining = field(default_factory=SeenInTraining)

    def with_spec(self, **changes: Any) -> "Encoders":
        return replace(self, spec=replace(self.spec, **changes))

    @property
    def embedded_items(self) -> int:
        """The size of the network's embedding table of items, the unknown one included."""
        return self.items.size - self.cold_items

    def with_cold_items(self, ids: pa.Array) -> "Encoders":
        """Adds any new `ids` to the catalog, with unknown features."""
        items = self.items.extended(ids)[0]
        added = items.size - self.items.size
        features = [np.pad(codes, [(0, added), (0, 0)]) for codes in self.item_features]
        return replace(
            self, items=items, cold_items=self.cold_items + added, item_features=features
        )

    @property
    def event_columns(self) -> list[str]:
        return [each.spec.name for each in self.event]

    @property
    def label_of_events(self) -> str:
        """The event feature that holds the first label, if the model's log was of impressions."""
        wanted = [label.casefold() for label in self.spec.labels[:1]]
        return next((name for name in self.event_columns if name.casefold() in wanted), "")

    def layout(self, schema: pa.Schema, columns: Columns, role: str) -> EventColumns:
        """The columns of a table that hold the model's events, and any labels to check."""
        weighted = [name for name in self.spec.recipe.target_weights if find_column(schema, name)]
        layout = EventColumns.find(schema, columns, role, [*self.event_columns, *weighted])
        if self.spec.filters_clicks and (clicks := layout.of_clicks(schema, columns.label)).clicked:
            return clicks
        if self.spec.reads_only_clicks:
            return layout.expecting_clicks(schema, [columns.label, *CLICK_COLUMNS])
        # Unclicked rows in training's log would have made the label an event feature.
        had_no_labels = self.spec.task == "click" and self.spec.signals and not self.event
        return layout.expecting_clicks(schema, [columns.label] if had_no_labels else [])

    @property
    def profile_starts(self) -> Indices:
        """[fields + 1]: each field's first column in a profile, which holds 0 if unknown."""
        return np.cumsum([0, *(each.spec.slots for each in self.profile)])

    @property
    def inputs(self) -> list[Input]:
        return declare_inputs(
            self.embedded_items,
            tuple(each.size for each in self.profile for _ in range(each.spec.slots)),
            tuple(each.size for each in self.context),
            tuple(each.size for each in self.event),
            self.spec.timing,
            len(self.spec.signal_columns),
        )

    @property
    def outputs(self) -> dict[str, Shape]:
        return declare_outputs(self.spec.task, len(self.spec.labels))

    def index(self, histories: Histories) -> Histories:
        """The histories as the model reads them: by its catalog, and in baskets if it has any."""
        return replace(histories.indexed_by(self.items), has_baskets=self.spec.has_baskets)

    def encode_events(self, histories: Histories) -> dict[str, np.ndarray]:
        """`Rows.events`, from histories that are indexed by the catalog."""
        events: dict[str, np.ndarray] = {"item": histories.events}
        if self.event:
            events["features"] = encode_rows(self.event, pa.table(histories.extras), "histories")
        if self.spec.actions:
            events["actions"] = self._has_actions(events["features"])
        if self.spec.timing:
            unknown = np.full(len(histories.events), np.nan)
            events["time"] = self.spec.timing.read(histories.times) if histories.times else unknown
            events["gap"] = self.spec.timing.buckets(gaps_between(events["time"], histories))
        return events

    def encode_actions(self, extras: pa.Table) -> Mask:
        """[events, actions]: whether each event is each of the model's actions."""
        return self._has_actions(encode_rows(self.event, extras, "events"))

    def _has_actions(self, features: Indices) -> Mask:
        actions = self.spec.actions
        return features[:, [each.field for each in actions]] == [each.index for each in actions]

    def count_unknown(self, **codes: Indices) -> dict[str, tuple[int, int]]:
        """Counts each field's unknown values and all its values, from a group's [rows, fields]."""
        return {
            f"{group}.{each.spec.name}": (int(np.count_nonzero(column == UNKNOWN)), len(column))
            for group, values in codes.items()
            for each, column in zip(getattr(self, group), values.T, strict=True)
        }


def encode_rows(fields: Sequence[Field], table: pa.Table, role: str) -> Indices:
    """[rows, fields]: the indices of fields that have one slot each."""
    codes = [x.encode(table[feature_column(table.schema, x.spec.name, role)]) for x in fields]
    return np.hstack([np.empty((len(table), 0), np.int64), *codes])
