"""Opening the tables of a scoring job, and finding their faults before any work starts."""

import logging
from dataclasses import dataclass
from typing import TypeVar, cast

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch._storage import PathLike
from dien_batch.options import Options, Request
from dien_batch.retrieval import Retriever
from dien_batch.scoring.engines._base import DryRunEngine
from dien_batch.scoring.steps._available import Available
from dien_batch.scoring.steps._candidates import check_catalog
from dien_batch.scoring.steps._cohort import Cohort, history_columns, shared_context
from dien_batch.scoring.steps._line import Outcome, score_cohort
from dien_batch.tables import (
    Encoders,
    EventColumns,
    ParquetTable,
    Table,
    count_unclicked,
    feature_column,
    find_column,
    require_column,
)

_AnyTable = TypeVar("_AnyTable", bound=Table)
_DRY_RUN_ROWS = 1000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobTables:
    """A job's input tables. Histories and users have only the columns that the model needs."""

    columns: Columns
    candidates: ParquetTable | None
    histories: ParquetTable
    users: ParquetTable | None
    available: ParquetTable | None

    @classmethod
    def open(cls, encoders: Encoders, request: Request) -> "JobTables":
        candidates, users, options = request.candidates, request.users, request.options
        columns = encoders.columns.updated(options.columns, "--column")
        histories = open_histories(
            ParquetTable.open(request.histories, "histories"), encoders, options
        )
        return cls(
            history_columns(histories.schema, encoders, options),
            None
            if candidates is None
            else _open_candidates(candidates, encoders, columns, options),
            histories,
            None
            if users is None
            else open_users(ParquetTable.open(users, "users"), encoders, columns),
            None
            if request.available is None
            else open_available(
                ParquetTable.open(request.available, "available"), columns, options
            ),
        )

    @property
    def tables(self) -> list[ParquetTable]:
        return [*self.by_user, *filter(None, [self.available])]

    @property
    def by_user(self) -> list[ParquetTable]:
        """Those that are joined."""
        return [table for table in (self.candidates, self.histories, self.users) if table]

    def read_available(self, options: Options) -> Available | None:
        if self.available is None:
            return None
        return Available.read(self.available.read(), self.columns, options.max_per)

    def dry_run(
        self,
        encoders: Encoders,
        retriever: Retriever | None,
        options: Options,
        available: Available | None,
    ) -> dict[Outcome, pa.Schema]:
        """Take the first rows through all but the network; return the schemas that come out."""
        rows = _DRY_RUN_ROWS if self.candidates else 1
        users = self.users and self.users.head()[:rows]
        cohort = Cohort(encoders, options, self.histories.head()[:rows], users, available)
        given = [self.candidates.head()[:rows]] if self.candidates else None
        tables = score_cohort(DryRunEngine(encoders, retriever), cohort, given)
        schemas = {outcome: table.schema for outcome, table in tables}
        if self.candidates is None:
            check_catalog(encoders, retriever, options, available)
        return schemas


def _open_candidates(
    where: PathLike, encoders: Encoders, columns: Columns, options: Options
) -> ParquetTable:
    table = ParquetTable.open(where, "candidates")
    needed = [
        require_column(table.schema, getattr(columns, key), key, table.role)
        for key in ("user_id", "item_id")
    ]
    shared = shared_context(encoders, options.context)
    for name in (field.spec.name for field in encoders.context if field.spec.name not in shared):
        try:
            needed.append(feature_column(table.schema, name, table.role))
        except DienError as error:
            raise DienError(f"{error} Or give all rows one value with --context.") from None
    if not options.ignore_time and (time := find_column(table.schema, columns.timestamp)):
        needed.append(time)
    needed += filter(None, [options.group_by and find_column(table.schema, options.group_by)])
    table.require_in_every_file(needed)
    return table


def open_histories(table: _AnyTable, encoders: Encoders, options: Options) -> _AnyTable:
    columns = history_columns(table.schema, encoders, options)
    layout = EventColumns.find(table.schema, columns, table.role, encoders.event_columns)
    require_same_kind_of_log(table, encoders, columns)
    return cast(_AnyTable, table.select(layout.names))


def require_same_kind_of_log(table: Table, encoders: Encoders, columns: Columns) -> None:
    """A click model that was trained on a log of clicks would take each impression for one."""
    label = find_column(table.schema, columns.label)
    if encoders.task != "click" or not encoders.signals or encoders.event or label is None:
        return
    first = next(iter(table.select([label]).batches()), None)
    if first is not None and count_unclicked(first[label]):
        raise DienError(
            f"The model was trained on a log of clicks, but column {label!r} of the {table.role} "
            "table has events that were not clicked. Keep only the clicks, or train on such a log."
        )


def open_available(table: _AnyTable, columns: Columns, options: Options) -> _AnyTable:
    return cast(_AnyTable, table.select(Available.needed(table.schema, columns, options.max_per)))


def open_users(table: _AnyTable, encoders: Encoders, columns: Columns) -> _AnyTable | None:
    features = [field.spec.name for field in encoders.profile if field.spec.kind != "id"]
    if not features:
        _log.warning("Ignoring --users: the model has no profile features.")
        return None
    user = require_column(table.schema, columns.user_id, "user_id", table.role)
    names = [user, *(feature_column(table.schema, name, table.role) for name in features)]
    return cast(_AnyTable, table.select(names))
