"""Opening the tables of a scoring job, and finding their faults before any work starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dien_batch._config import Columns
from dien_batch._storage import PathLike
from dien_batch.scoring._cohort import Cohort, Outcome
from dien_batch.scoring._options import Options
from dien_batch.scoring._request import Request
from dien_batch.tables._encoders import Encoders, feature_column
from dien_batch.tables._events import EventColumns
from dien_batch.tables._parquet import ParquetTable
from dien_batch.tables._schemas import find_column, require_column
from dien_batch.tables._vocabulary import Indices

_REHEARSED_ROWS = 1000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """The histories and the users are narrowed to the columns that the model needs."""

    columns: Columns
    candidates: ParquetTable | None
    histories: ParquetTable
    users: ParquetTable | None

    @classmethod
    def open(cls, encoders: Encoders, request: Request) -> "Inputs":
        candidates, users, options = request.candidates, request.users, request.options
        columns = encoders.columns.updated(options.columns, "--column")
        history_table = ParquetTable.open(request.histories, "histories")
        layout = EventColumns.find(history_table.schema, columns, history_table.role)
        return cls(
            columns,
            None
            if candidates is None
            else _open_candidates(candidates, encoders, columns, options),
            history_table.select(layout.names),
            None if users is None else _open_users(users, encoders, columns),
        )

    @property
    def tables(self) -> list[ParquetTable]:
        return [table for table in (self.candidates, self.histories, self.users) if table]

    def rehearse(self, encoders: Encoders, options: Options) -> dict[Outcome, pa.Schema]:
        """Take the first rows through all but the network; return the schemas that come out."""
        rows = _REHEARSED_ROWS if self.candidates else 1
        users = self.users and self.users.head()[:rows]
        cohort = Cohort(_Understudy(encoders), options, self.histories.head()[:rows], users)
        chunks = [self.candidates.head()[:rows]] if self.candidates else None
        return {outcome: table.schema for outcome, table in cohort.score(chunks)}


@dataclass(frozen=True)
class _Understudy:
    """Stands in for the model in a rehearsal, so that the launcher needs no session."""

    encoders: Encoders
    device: str = "cpu"
    max_cells: int = 65_536

    def compute(self, output: str, inputs: Mapping[str, Indices]) -> NDArray[np.float32]:
        steps = inputs["history"].shape[1:] if output == "attention" else ()
        return np.zeros(inputs["candidates"].shape + steps, np.float32)


def _open_candidates(
    where: PathLike, encoders: Encoders, columns: Columns, options: Options
) -> ParquetTable:
    table = ParquetTable.open(where, "candidates")
    needed = [
        require_column(table.schema, getattr(columns, key), key, table.role)
        for key in ("user_id", "item_id")
    ]
    needed += [
        feature_column(table.schema, field.spec.name, table.role) for field in encoders.context
    ]
    if not options.ignore_time and (time := find_column(table.schema, columns.timestamp)):
        needed.append(time)
    table.require_in_every_file(needed)
    return table


def _open_users(where: PathLike, encoders: Encoders, columns: Columns) -> ParquetTable | None:
    table = ParquetTable.open(where, "users")
    features = [field.spec.name for field in encoders.profile if field.spec.kind != "id"]
    if not features:
        _log.warning("Ignoring --users: the model has no profile features.")
        return None
    user = require_column(table.schema, columns.user_id, "user_id", table.role)
    return table.select(
        [user, *(feature_column(table.schema, name, table.role) for name in features)]
    )
