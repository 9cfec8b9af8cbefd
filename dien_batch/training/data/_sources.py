"""Opening the training tables."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.tables import (
    EventColumns,
    Table,
    TableLike,
    feature_column,
    find_column,
    open_table,
    require_column,
)
from dien_batch.training.data._samples import impression_columns

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    """The training tables, each narrowed to the columns that the config asks for."""

    events: Table
    items: Table | None
    users: Table | None
    samples: Table | None
    layout: EventColumns
    """Of the events. Its extras are their features, then any other columns that are needed."""
    event_features: list[str]
    item_features_in_events: list[str]
    """Those that the config names, and that no item table has."""

    @classmethod
    def open(
        cls,
        config: Config,
        events: TableLike,
        items: TableLike | None,
        users: TableLike | None,
        samples: TableLike | None,
    ) -> "Sources":
        features, log = config.features, open_table(events, "events")
        given = {"items": items, "users": users, "samples": samples}
        tables = {role: open_table(x, role) for role, x in given.items() if x is not None}

        def is_only_in_events(name: str) -> bool:
            in_items = "items" in tables and find_column(tables["items"].schema, name)
            return not in_items and find_column(log.schema, name) is not None

        named = [*(features.item or ()), *features.text]
        borrowed = _sorted_columns(log, filter(is_only_in_events, named))
        of_items = [name for name in named if not is_only_in_events(name)]
        of_events = _sorted_columns(log, features.event)
        extras = [*of_events, *config.training.target_weights, *borrowed]
        layout = EventColumns.find(log.schema, config.columns, log.role, extras)
        _say_unused(log, layout.names, "event or item")
        return cls(
            log.select(layout.names),
            _narrow(tables, "items", of_items, features.item is None, config),
            _narrow(tables, "users", features.user or (), features.user is None, config),
            _narrow(tables, "samples", features.context or (), features.context is None, config),
            layout,
            of_events,
            borrowed,
        )


def _narrow(
    tables: dict[str, Table], role: str, named: Sequence[str], or_all: bool, config: Config
) -> Table | None:
    """A table's keys and the `named` features. With `or_all`, its other columns too."""
    if role not in tables:
        if named:
            raise DienError(f"The config names the features {', '.join(named)}. Give --{role}.")
        return None
    table = tables[role]
    if role == "samples":
        keys = impression_columns(table.schema, config.columns)
    else:
        key = {"items": "item_id", "users": "user_id"}[role]
        keys = [require_column(table.schema, getattr(config.columns, key), key, role)]
    others = _other_columns(table, [*keys, config.columns.tiebreak]) if or_all else []
    used = [*keys, *_sorted_columns(table, [*named, *others])]
    _say_unused(table, used, {"items": "item", "users": "user", "samples": "context"}[role])
    return table.select(used)


def _sorted_columns(table: Table, names: Iterable[str]) -> list[str]:
    """Sorted, so that the order of columns in a file does not change the model."""
    found = {feature_column(table.schema, name, table.role) for name in names}
    return sorted(found, key=lambda name: (name.casefold(), name))


def _other_columns(table: Table, used: Sequence[str | None]) -> list[str]:
    names = table.schema.names
    return [name for name in names if name not in used and not _UNNAMED_INDEX.fullmatch(name)]


def _say_unused(table: Table, used: Sequence[str], key: str) -> None:
    if unused := _other_columns(table, used):
        _log.info(
            f"Not using {', '.join(unused)} of the {table.role} table. To learn from a column, "
            f"list it as {key} under [features] in a --config file."
        )
