"""Opening the training tables, and choosing which of their columns to read."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.tables import (
    CLICK_COLUMNS,
    EventColumns,
    Table,
    TableLike,
    count_unclicked,
    feature_column,
    find_column,
    inexact_ids,
    is_list,
    open_optional,
    open_table,
    require_column,
)
from dien_batch.training.data._kinds import is_listed

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_HOW_TO_USE = {
    "events": "To learn from a column, list it as `event` under [features] in a --config file, or "
    "as `item` if it describes the item.",
    "items": "To learn from a column, list it as `item` under [features] in a --config file.",
    "users": "To learn from a column, list it as `user` under [features] in a --config file.",
    "samples": "Only what `context` names under [features] is learned from. That is for what is "
    "known before an impression, such as the device, and never for an outcome.",
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """The training tables, each narrowed to the columns that the config asks for."""

    config: Config
    """As given, except that the labels of a log of impressions have become event features."""
    events: Table
    items: Table | None
    users: Table | None
    samples: Table | None
    layout: EventColumns
    """The columns of the events. Its `extras` start with the event features."""
    event_features: list[str]
    item_features_in_events: list[str]
    """Item features that the config names, and that only the events table has."""
    samples_are_the_log: bool

    @property
    def has_only_clicks(self) -> bool:
        """Whether every event is a click. Without samples, only `target_weights` allows others."""
        has_weights = is_listed(self.config.columns.label, self.layout.extras)
        return self.layout.clicked is not None or (self.samples is None and not has_weights)

    @classmethod
    def open(
        cls,
        config: Config,
        events: TableLike | None,
        items: TableLike | None,
        users: TableLike | None,
        samples: TableLike | None,
        is_warm_start: bool = False,
    ) -> "Sources":
        """Without `events`, the samples are also the log. If their negatives were sampled, then
        only their clicks are, since only those are the same in the log of a scoring job.
        """
        log = open_table(samples, "samples") if events is None else open_table(events, "events")
        labels = config.training.labels or (config.columns.label,)
        only_clicks = events is None and config.training.negative_rate < 1
        if events is None:
            config = _with_event_features(config, () if only_clicks else labels)
            label_columns(log.schema, config)  # if one is missing, this says how to name it
        elif config.model.signals and not (is_warm_start or config.features.event):
            config = _with_event_features(config, _labels_in_events(log, labels, config))

        features, item_table = config.features, open_optional(items, "items")
        of_items = [*(features.item or ()), *features.text]
        in_events = [
            name
            for name in of_items
            if find_column(log.schema, name)
            and not (item_table and find_column(item_table.schema, name))
        ]
        of_items = [name for name in of_items if name not in in_events]
        in_events, event_features = (_sorted_columns(log, x) for x in (in_events, features.event))
        extras = [*event_features, *config.training.target_weights, *in_events]
        layout = EventColumns.find(log.schema, config.columns, log.role, extras)
        if only_clicks:
            layout = layout.of_clicks(log.schema, config.columns.label)
            _log.info("The histories are the clicks. To learn from the rest, give all as --events.")
        _require_exact_ids(log, [layout.user, layout.item])
        if samples is None:
            _refuse_impressions(log, config)
        if events is not None:
            _log_unused(log, layout.names)
        return cls(
            config,
            log.select(layout.names),
            _open_keyed(item_table, "item", of_items, config),
            _open_keyed(users, "user", features.user or (), config),
            _open_samples(samples, config, layout.names if events is None else []),
            layout,
            event_features,
            in_events,
            events is None,
        )


def sample_keys(schema: pa.Schema, config: Config) -> list[str]:
    """The samples' columns of the user, the item and, unless it is ignored, the time."""
    keys = ("user_id", "item_id", "timestamp")[: 2 if config.training.ignore_time else 3]
    return [require_column(schema, getattr(config.columns, key), key, "samples") for key in keys]


def label_columns(schema: pa.Schema, config: Config) -> list[str]:
    names = config.training.labels or [config.columns.label]
    return [require_column(schema, name, "label", "samples") for name in names]


def _with_event_features(config: Config, names: Sequence[str]) -> Config:
    changes = {
        key: tuple(dict.fromkeys([*names, *getattr(config.features, key)]))
        for key in ("event", "categorical")
    }
    return config.updated({"features": changes}, "the config")


def _labels_in_events(log: Table, labels: Sequence[str], config: Config) -> list[str]:
    """The labels that the events have too, if the first shows that not all events are clicks."""
    first = find_column(log.schema, labels[0])
    in_lists = EventColumns.find(log.schema, config.columns, log.role).in_lists
    if first is None or in_lists != is_list(log.schema.field(first).type):
        return []
    has_negatives = count_unclicked(_values(log, first))
    return [name for name in labels if has_negatives and find_column(log.schema, name)]


def _open_keyed(
    source: TableLike | None, side: str, named: Sequence[str], config: Config
) -> Table | None:
    """The items or users table: its id and the `named` features, or all if none are listed."""
    role, key = f"{side}s", f"{side}_id"
    if source is None:
        _refuse_features(named, role)
        return None
    table = open_table(source, role)
    id_column = require_column(table.schema, getattr(config.columns, key), key, role)
    _require_exact_ids(table, [id_column])
    if getattr(config.features, side) is None:
        named = [*named, *_other_columns(table, [id_column, config.columns.tiebreak])]
    used = [id_column, *_sorted_columns(table, named)]
    _log_unused(table, used)
    return table.select(used)


def _open_samples(source: TableLike | None, config: Config, of_log: Sequence[str]) -> Table | None:
    """Their keys, labels and context features. `of_log` are the columns that are read as events."""
    context = config.features.context or ()
    if source is None:
        _refuse_features(context, "samples")
        return None
    table = open_table(source, "samples")
    keys, labels = sample_keys(table.schema, config), label_columns(table.schema, config)
    _require_exact_ids(table, keys[:2])
    if twice := [name for name in labels if is_listed(name, context)]:
        raise DienError(f"{twice[0]!r} is a label, so it gives the answer away as a feature.")
    time = find_column(table.schema, config.columns.timestamp)
    if time and config.training.ignore_time:  # --until still needs it
        context = (*context, time)
    used = [*keys, *labels, *_sorted_columns(table, context)]
    _log_unused(table, [*used, *of_log])
    return table.select(used)


def _refuse_features(named: Sequence[str], missing_table: str) -> None:
    if named:
        raise DienError(
            f"The config names the features {', '.join(named)}. Give --{missing_table}."
        )


def _require_exact_ids(table: Table, names: Sequence[str]) -> None:
    for name in names:
        dtype = table.schema.field(name).type
        is_float = pa.types.is_floating(dtype.value_type if is_list(dtype) else dtype)
        problems = (inexact_ids(part, name) for part in _values(table, name))
        if is_float and (problem := next(filter(None, problems), None)):
            raise DienError(f"Cannot use the {table.role} table. {problem}")


def _refuse_impressions(events: Table, config: Config) -> None:
    """Without samples, every event is learned as something that its user chose."""
    for wanted in (config.columns.label, *CLICK_COLUMNS):
        name = find_column(events.schema, wanted)
        if name is None or is_listed(name, config.training.target_weights):
            continue
        if negatives := count_unclicked(_values(events, name)):
            total = sum(map(len, _values(events, name)))
            raise DienError(
                f"Column {name!r} says that {negatives:,} of {total:,} events were not "
                "clicked, and they would be learned as clicks. Give impressions as --samples, or "
                "keep only the clicks. If the column means something else, rename it."
            )


def _values(table: Table, name: str) -> Iterator[pa.ChunkedArray]:
    """A column in batches, with any lists flattened."""
    for batch in table.select([name]).batches():
        yield pc.list_flatten(batch[name]) if is_list(batch[name].type) else batch[name]


def _sorted_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Sorted, so that the order of columns in a file does not change the model."""
    found = {feature_column(table.schema, name, table.role) for name in names}
    return sorted(found, key=lambda name: (name.casefold(), name))


def _other_columns(table: Table, used: Sequence[str | None]) -> list[str]:
    return [x for x in table.schema.names if x not in used and not _PANDAS_INDEX.fullmatch(x)]


def _log_unused(table: Table, used: Sequence[str]) -> None:
    if unused := _other_columns(table, used):
        _log.info(f"Not using {', '.join(unused)} of the {table.role} table.")
        _log.info(_HOW_TO_USE[table.role])
