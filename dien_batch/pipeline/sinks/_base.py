"""What the job asks of each kind of output."""

import logging
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._formats import MODEL_WORK
from dien_batch.output import LOST_AND_FOUND, Claim, OutputFolder
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Counts, Summary
from dien_batch.tables import DELTA_LOG, FORMAT_VERSION, SUMMARY, WORK, with_types

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sink(OutputFolder):
    """A kind of scored table. Workers get a copy, so it must be picklable."""

    @property
    def index(self) -> str:
        return SUMMARY

    def staging(self, fingerprint: str) -> Staging:
        return Staging.open(self.folder / WORK, fingerprint)

    def requirements(self) -> dict[str, str]:
        """What a worker needs to publish, beyond Beam's own image: libraries and their versions."""
        return {}

    def fit(self, schema: pa.Schema) -> pa.Schema:
        """The schema in types that this output can hold. Raises for a column that it cannot."""
        return schema

    def cast(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """Cast scored rows to the schema that `fit` returned."""
        for field, column in zip(schema, table.columns, strict=True):
            if column.null_count and not field.nullable:
                raise DienError(
                    f"Column {field.name!r} has missing values, and is NOT NULL in {self.folder}. "
                    "Fill them in the input, or drop that constraint."
                )
        try:
            return with_types(table, schema).rename_columns(schema.names)
        except pa.ArrowInvalid as error:
            raise DienError(
                f"A value does not fit its column in this output ({error}). Round it in the "
                "input if it is a time finer than microseconds, or else widen the column."
            ) from error

    @abstractmethod
    def summary(self) -> Summary:
        """The summary of the result that readers get now; empty if there is none."""

    @abstractmethod
    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        """Make the staged parts the result. Readers get all of them, or none."""

    def replaced(self, new: Counts) -> Summary | None:
        """The summary of the result that is being replaced, for the checks to compare with."""
        summary = self.summary()
        return summary if summary.get("format_version") == FORMAT_VERSION else None

    def has_published(self, claim: Claim) -> bool:
        return self.summary().get("attempt") == claim.attempt

    def _retyped(
        self, given: pa.Schema, change: Callable[[pa.Field], pa.Field], name: str
    ) -> pa.Schema:
        schema = pa.schema(map(change, given), given.metadata)
        for old, new in zip(given, schema, strict=True):
            if old != new:
                _log.warning(f"Writing {new.name!r} as {new.type}: {name} has no {old.type}.")
        return schema

    def _stored_summary(self) -> Summary:
        """Empty if there is none, or it is another program's."""
        summary = (self.folder / SUMMARY).read_json()
        return summary if {"format_version", "counts"} <= summary.keys() else {}

    def _require_only(self, *own: re.Pattern[str]) -> None:
        """Refuse a folder that holds anything visible but files with such names."""
        names = [entry.base_name for entry in self.folder.entries()]
        others = [name for name in names if not any(kind.fullmatch(name) for kind in own)]
        # Other hidden files may stay, but these would be misread or replaced. A summary that lies
        # beside our own parts is taken to be ours.
        in_the_way = {DELTA_LOG, MODEL_WORK}
        if others == names and not self._stored_summary():
            in_the_way.add(SUMMARY)
        for name in others:
            if name in in_the_way or not name.startswith(("_", ".", LOST_AND_FOUND)):
                raise DienError(
                    f"{self.folder} holds {name!r}, which dien-batch did not write in this "
                    "--output-format and will not delete. Move it away, or choose another --output."
                )


def in_parallel(
    action: Callable[..., _Result], calls: Iterable[tuple[object, ...]]
) -> list[_Result]:
    with ThreadPoolExecutor(16) as pool:  # an object store takes a while over each file
        return list(pool.map(lambda arguments: action(*arguments), calls))
