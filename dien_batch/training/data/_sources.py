"""Opening the training tables."""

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
    open_table,
    require_column,
)
from dien_batch.training.data._kinds import is_listed
from dien_batch.training.data._samples import impression_columns, label_columns

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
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
    """As given, but in a log of impressions the labels are among the event features."""
    events: Table
    items: Table | None
    users: Table | None
    samples: Table | None
    layout: EventColumns
    """Of the events. Its extras are their features, then any other columns that are needed."""
    event_features: list[str]
    item_features_in_events: list[str]
    """Those that the config names, and that no item table has."""
    samples_are_the_log: bool

    @property
    def has_only_clicks(self) -> bool:
        """Without samples, a log with zeros among its labels is refused unless they are weighed."""
        is_weighed = is_listed(self.config.columns.label, self.layout.extras)
        return self.layout.clicked is not None or (self.samples is None and not is_weighed)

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
        """Without events, the samples are the log too. A warm start keeps its event features.

        If they lack negatives, only their clicks are: those alone are the same in a job's log.
        """
        log = open_table(samples, "samples") if events is None else open_table(events, "events")
        labels = config.training.labels or (config.columns.label,)
        only_clicks = events is None and config.training.negative_rate < 1
        if events is None:
            config = _with_actions(config, () if only_clicks else labels)
        elif config.model.signals and not (is_warm_start or config.features.event):
            config = _with_actions(config, _labels_of_impressions(log, labels, config))
        features = config.features
        given = {"items": items, "users": users, "samples": samples}
        tables = {role: open_table(x, role) for role, x in given.items() if x is not None}

        def is_only_in_events(name: str) -> bool:
            in_items = "items" in tables and find_column(tables["items"].schema, name)
            return not in_items and find_column(log.schema, name) is not None

        if events is None:
            label_columns(log.schema, config)  # for its message, which says how to name one
        named = [*(features.item or ()), *features.text]
        borrowed = _sorted_columns(log, filter(is_only_in_events, named))
        of_items = [name for name in named if not is_only_in_events(name)]
        of_events = _sorted_columns(log, features.event)
        extras = [*of_events, *config.training.target_weights, *borrowed]
        layout = EventColumns.find(log.schema, config.columns, log.role, extras)
        if only_clicks:
            layout = layout.of_clicks(log.schema, config.columns.label)
            _log.info("The histories are the clicks. To learn from the rest, give all as --events.")
        _require_exact_ids(log, [layout.user, layout.item])
        if samples is None:
            _refuse_impressions(log, config)
        as_log = layout.names if events is None else []
        if events is not None:
            _say_unused(log, layout.names)
        return cls(
            config,
            log.select(layout.names),
            _narrow(tables, "items", of_items, features.item is None, config),
            _narrow(tables, "users", features.user or (), features.user is None, config),
            _narrow(tables, "samples", features.context or (), False, config, as_log),
            layout,
            of_events,
            borrowed,
            events is None,
        )


def _with_actions(config: Config, names: Sequence[str]) -> Config:
    changes = {
        key: tuple(dict.fromkeys([*names, *getattr(config.features, key)]))
        for key in ("event", "categorical")
    }
    return config.updated({"features": changes}, "the config")


def _labels_of_impressions(log: Table, labels: Sequence[str], config: Config) -> list[str]:
    """Those that the events have, if the first shows that they are not all clicks."""
    first = find_column(log.schema, labels[0])
    in_lists = EventColumns.find(log.schema, config.columns, log.role).in_lists
    if first is None or in_lists != is_list(log.schema.field(first).type):
        return []
    if not count_unclicked(_values(log, first)):
        return []
    return [name for name in labels if find_column(log.schema, name)]


def _narrow(
    tables: dict[str, Table],
    role: str,
    named: Sequence[str],
    or_all: bool,
    config: Config,
    used_elsewhere: Sequence[str] = (),
) -> Table | None:
    """A table's keys and the `named` features. With `or_all`, its other columns too."""
    if role not in tables:
        if named:
            raise DienError(f"The config names the features {', '.join(named)}. Give --{role}.")
        return None
    table = tables[role]
    if role == "samples":
        keys = impression_columns(table.schema, config)
    else:
        key = {"items": "item_id", "users": "user_id"}[role]
        keys = [require_column(table.schema, getattr(config.columns, key), key, role)]
    _require_exact_ids(table, keys[:2])
    others = _other_columns(table, [*keys, config.columns.tiebreak]) if or_all else []
    if role == "samples" and config.training.ignore_time:  # --until still cuts the samples
        others += filter(None, [find_column(table.schema, config.columns.timestamp)])
    used = [*keys, *_sorted_columns(table, [*named, *others])]
    labels = label_columns(table.schema, config) if role == "samples" else []
    if twice := [name for name in labels if is_listed(name, tuple(named))]:
        raise DienError(f"{twice[0]!r} is a label, so it gives the answer away as a feature.")
    _say_unused(table, [*used, *used_elsewhere])
    return table.select(used)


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
        if name is None or is_listed(name, tuple(config.training.target_weights)):
            continue
        if negatives := count_unclicked(_values(events, name)):
            total = sum(map(len, _values(events, name)))
            raise DienError(
                f"Column {name!r} says that {negatives:,} of {total:,} events were not "
                "clicked, and they would be learned as clicks. Give impressions as --samples, or "
                "keep only the clicks. If the column means something else, rename it."
            )


def _values(table: Table, name: str) -> Iterator[pa.ChunkedArray]:
    for batch in table.select([name]).batches():
        yield pc.list_flatten(batch[name]) if is_list(batch[name].type) else batch[name]


def _sorted_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Sorted, so that the order of columns in a file does not change the model."""
    found = {feature_column(table.schema, name, table.role) for name in names}
    return sorted(found, key=lambda name: (name.casefold(), name))


def _other_columns(table: Table, used: Sequence[str | None]) -> list[str]:
    names = table.schema.names
    return [name for name in names if name not in used and not _UNNAMED_INDEX.fullmatch(name)]


def _say_unused(table: Table, used: Sequence[str]) -> None:
    if unused := _other_columns(table, used):
        _log.info(f"Not using {', '.join(unused)} of the {table.role} table.")
        _log.info(_HOW_TO_USE[table.role])
