"""What the job asks of each kind of output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from dien_batch._storage import Location
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Counts, Summary
from dien_batch.tables import FORMAT_VERSION, with_types


@dataclass(frozen=True)
class Sink(ABC):
    """It travels to the workers. A runner may stop or repeat any of its calls."""

    folder: Location
    overwrite: bool

    def fit(self, plan: Plan) -> Plan:
        """The plan, with columns of types that this output can hold. Refuse any others."""
        return plan

    def cast(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """Scored rows in those types."""
        return with_types(table, schema)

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
