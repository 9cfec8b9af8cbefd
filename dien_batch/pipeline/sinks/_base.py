"""What the job asks of each kind of output."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._storage import Location
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Counts, Summary
from dien_batch.tables import DELTA_LOG, FORMAT_VERSION, with_types

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sink(ABC):
    """It travels to the workers. A runner may stop or repeat any of its calls."""

    folder: Location
    overwrite: bool

    def requirements(self) -> dict[str, str]:
        """What a worker needs to publish, beyond Beam's own image: libraries and their versions."""
        return {}

    def fit(self, plan: Plan) -> Plan:
        """The plan, with columns of types that this output can hold. Refuse any others."""
        return plan

    def cast(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """Scored rows in those types."""
        try:
            return with_types(table, schema)
        except pa.ArrowInvalid as error:
            raise DienError(
                f"A time is finer than the microseconds that this output keeps ({error}). Round it "
                "in the input, or store it as an integer, or write only Parquet."
            ) from error

    @abstractmethod
    def check(self, fingerprint: str) -> Staging:
        """Refuse, before any work, an output that the job must not write. Claim nothing yet."""

    @abstractmethod
    def summary(self) -> Summary:
        """That of the result which readers get now; empty if there is none."""

    @abstractmethod
    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        """Make the staged parts the result. Readers get all of them, or none."""

    @abstractmethod
    def repair(self, staging: Staging) -> None:
        """Finish or undo a `publish` that was stopped, whichever job it belonged to."""

    def replaced(self, new: Counts) -> Summary | None:
        """What the checks compare the new result with."""
        summary = self.summary()
        return summary if summary.get("format_version") == FORMAT_VERSION else None

    def has_published(self, staging: Staging) -> bool:
        return self.summary().get("attempt") == staging.attempt

    def _retyped(self, plan: Plan, change: Callable[[pa.Field], pa.Field], name: str) -> Plan:
        given = plan.output_schemas["scored"]
        schema = pa.schema(map(change, given), given.metadata)
        if schema == given:
            return plan
        for old, new in zip(given, schema, strict=True):
            if old != new:
                _log.warning(f"Writing {new.name!r} as {new.type}: {name} has no {old.type}.")
        return replace(
            plan,
            output_schemas={**plan.output_schemas, "scored": schema},
            fingerprint=checksum(f"{plan.fingerprint} for {name}".encode()),
        )

    def _require_only(self, *own: re.Pattern[str]) -> None:
        """Refuse a folder that holds anything visible but files with such names."""
        if self.folder.is_file():
            raise DienError(f"{self.folder} is a file. Give a folder as --output.")
        for name in (entry.base_name for entry in self.folder.entries()):
            is_ignored = name.startswith(("_", ".")) and name != DELTA_LOG
            if not (is_ignored or any(kind.fullmatch(name) for kind in own)):
                raise DienError(
                    f"{self.folder} holds {name!r}, which dien-batch did not write in this "
                    "--output-format and will not delete. Move it away, or choose another --output."
                )

    def _needs_overwrite(self) -> DienError:
        return DienError(f"{self.folder} already holds a result. Add --overwrite to replace it.")


def in_parallel(
    action: Callable[..., _Result], calls: Iterable[tuple[object, ...]]
) -> list[_Result]:
    with ThreadPoolExecutor(16) as pool:  # an object store takes a while over each file
        return list(pool.map(lambda arguments: action(*arguments), calls))
