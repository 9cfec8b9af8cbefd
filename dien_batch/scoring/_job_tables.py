"""Opening the tables of a scoring job, and finding their faults before any work starts."""

import logging
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.manifests import SourceTable
from dien_batch.options import Options, Request
from dien_batch.retrieval import Retriever
from dien_batch.scoring.engines._base import DryRunEngine
from dien_batch.scoring.rules._available import Available
from dien_batch.scoring.rules._exclusions import Exclusions
from dien_batch.scoring.steps._candidates import check_catalog
from dien_batch.scoring.steps._cohort import (
    Cohort,
    history_columns,
    history_layout,
    read_as_of,
    shared_context,
)
from dien_batch.scoring.steps._line import score_cohort
from dien_batch.scoring.steps._select import merge_audiences
from dien_batch.tables import (
    Encoders,
    ParquetTable,
    Table,
    empty_table,
    feature_column,
    find_column,
    flag_column,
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
    exclude: ParquetTable | None
    for_users: ParquetTable | None

    @classmethod
    def open(cls, encoders: Encoders, request: Request) -> "JobTables":
        options = request.options
        options.require_tables(request.users, request.available)
        columns = encoders.spec.columns.updated(options.columns, "--column")
        histories = open_histories(
            ParquetTable.open(request.histories, "histories"), encoders, options
        )
        time = history_layout(histories.schema, encoders, options).time
        histories = histories.before(time, *read_as_of(encoders, options))
        candidates, users, available, exclude, for_users = (
            None if (where := getattr(request, role)) is None else ParquetTable.open(where, role)
            for role in ("candidates", "users", "available", "exclude", "for_users")
        )
        return cls(
            history_columns(histories.schema, encoders, options),
            candidates and _check_candidates(candidates, encoders, columns, options),
            histories,
            users and open_users(users, encoders, options),
            available and open_available(available, columns, options),
            exclude and open_exclude(exclude, columns),
            for_users and open_for_users(for_users, columns),
        )

    @property
    def tables(self) -> list[ParquetTable]:
        return [*self.by_user, *filter(None, [self.available])]

    @property
    def by_user(self) -> list[ParquetTable]:
        """The tables that are shuffled by user."""
        tables = self.candidates, self.histories, self.users, self.exclude, self.for_users
        return [table for table in tables if table]

    @property
    def snapshots(self) -> dict[str, dict[str, Any]]:
        return {table.role: table.snapshot for table in self.tables if table.snapshot}

    def describe(self) -> dict[str, dict[str, Any]]:
        """For the summary."""
        return {table.role: SourceTable.of(table).model_dump() for table in self.tables}

    def read_available(self, options: Options) -> Available | None:
        if self.available is None:
            return None
        return Available.read(self.available.read(), self.columns, options)

    def dry_run(
        self,
        encoders: Encoders,
        retriever: Retriever | None,
        options: Options,
        available: Available | None,
    ) -> dict[str, pa.Schema]:
        """Run the first rows through every step but the network, and return the output schemas.

        They are by outcome. With --top-users, "best" is that of a bucket's rows before the merge.
        """
        rows = _DRY_RUN_ROWS if self.candidates else 1
        users, exclude, named = (
            x and x.head()[:rows] for x in (self.users, self.exclude, self.for_users)
        )
        events = self.histories.head()[:rows]
        cohort = Cohort(encoders, options, events, users, available, exclude, named)
        given = [self.candidates.head()[:rows]] if self.candidates else None
        tables = score_cohort(
            DryRunEngine(encoders, retriever), cohort, given, bool(options.top_users)
        )
        schemas: dict[str, pa.Schema] = {outcome: table.schema for outcome, table in tables}
        if options.top_users:
            schemas["best"] = schemas["scored"]
            merged, _ = merge_audiences([empty_table(schemas["best"])], cohort.columns, options)
            schemas["scored"] = merged.schema
        if self.candidates is None:
            check_catalog(encoders, retriever, options, available)
        return schemas


def _check_candidates(
    table: ParquetTable, encoders: Encoders, columns: Columns, options: Options
) -> ParquetTable:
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
    layout = history_layout(table.schema, encoders, options)
    return cast(_AnyTable, table.select(layout.names))


def open_available(table: _AnyTable, columns: Columns, options: Options) -> _AnyTable:
    return cast(_AnyTable, table.select(Available.needed(table.schema, columns, options)))


def open_exclude(table: _AnyTable, columns: Columns) -> _AnyTable:
    return cast(_AnyTable, table.select(Exclusions.needed(table.schema, columns)))


def open_for_users(table: _AnyTable, columns: Columns) -> _AnyTable:
    user = require_column(table.schema, columns.user_id, "user_id", table.role)
    return cast(_AnyTable, table.select([user]))


def open_users(table: _AnyTable, encoders: Encoders, options: Options) -> _AnyTable | None:
    features = [field.spec.name for field in encoders.profile if field.spec.kind != "id"]
    names = [feature_column(table.schema, name, table.role) for name in features]
    if options.available_by:
        names.append(flag_column(table.schema, options.available_by, "--available-by", table.role))
    if not names:
        _log.warning("Ignoring --users: the model has no profile features.")
        return None
    user_id = encoders.spec.columns.updated(options.columns, "--column").user_id
    user = require_column(table.schema, user_id, "user_id", table.role)
    return cast(_AnyTable, table.select([user, *names]))
