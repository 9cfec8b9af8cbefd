"""What passes from each step of scoring to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dien_batch.tables import Rows


@dataclass(frozen=True)
class Batch:
    """Encoded candidates, with the results of the steps so far."""

    rows: Rows
    given: pa.Table | None = None
    """The same rows with the columns that the user gave. None if the job generated them."""
    schema: pa.Schema | None = None
    """The original types of `given`, to restore on output. Arrow cannot `take` from all types."""
    results: dict[str, pa.Array] = field(default_factory=dict)
    """The output's new columns so far, by key: "score", then "rank" and "explanation"."""
    priority: np.ndarray | None = None
    """[rows]: what lists are ranked by. Retrieved rows may have an estimate before being scored."""
    is_retrieved: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> "Batch":
        """The rows with these numbers."""
        return Batch(
            self.rows[chosen],
            None if self.given is None else self.given.take(chosen),
            self.schema,
            {key: column.take(chosen) for key, column in self.results.items()},
            None if self.priority is None else self.priority[chosen],
            self.is_retrieved,
        )

    def with_result(self, key: str, column: pa.Array) -> "Batch":
        return replace(self, results={**self.results, key: column})

    @staticmethod
    def concat(parts: Sequence["Batch"]) -> "Batch":
        first = parts[0]
        priorities = [part.priority for part in parts if part.priority is not None]
        return Batch(
            Rows.concat([part.rows for part in parts]),
            None if first.given is None else pa.concat_tables(part.given for part in parts),
            first.schema,
            {key: pa.concat_arrays([part.results[key] for part in parts]) for key in first.results},
            np.concatenate(priorities) if priorities else None,
        )
