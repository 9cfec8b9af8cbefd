"""What users can ask of `related`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from dien_batch._config import Settings
from dien_batch.options._flags import flag, same_flag
from dien_batch.options._scoring import JobOptions, Options, Request


class RelatedOptions(Settings):
    """The lists of a product page."""

    kind: Literal["similar", "together"] = flag(
        ..., "List an item's substitutes (similar), or what users choose with it (together)."
    )
    top_k: int = flag(..., "List this many related items for each item.", "K", low=1)
    available: Any = flag(None, "List only the items that are in this table.", "P")
    max_per: Mapping[str, PositiveInt] = same_flag(Options, "max_per")
    nested: bool = same_flag(Options, "nested")
    output_format: Literal["parquet", "delta"] = same_flag(JobOptions, "output_format")
    columns: Mapping[str, str] = same_flag(Options, "columns")
    max_shrinkage: float | None = same_flag(Options, "max_shrinkage")
    overwrite: bool = same_flag(Request, "overwrite")
