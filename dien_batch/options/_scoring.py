"""The options of `score`, `predict`, `related` and `vectors`, in groups that commands can share."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from dien_batch._config import Settings
from dien_batch._errors import DienError
from dien_batch.options._flags import flag, limit_flag, read_flags, same_flag, table_flag


class InputLimits(Settings):
    """The limits of the data checks that training shares with scoring."""

    max_rejected: float | None = limit_flag("rows that cannot be used")
    max_cold_users: float | None = limit_flag("users without a history")
    max_unknown_items: float | None = limit_flag("rows with an unknown item")
    max_unknown_values: float | None = limit_flag("missing or unknown values in a feature")
    max_skipped_events: float | None = limit_flag("events without a user, an item or a time")


class Limits(InputLimits):
    """A job that exceeds one of these limits publishes nothing."""

    max_unknown_events: float | None = limit_flag("events with an unknown item")
    max_event_shift: float | None = limit_flag("events that differ in kind from the training log")
    max_unmatched: float | None = limit_flag("unmatched values in --exclude or --available-by")
    max_shrinkage: float | None = limit_flag("users or rows lost since the replaced result")
    max_stale_days: float | None = flag(
        None, "Accept a log that ends this long before the as-of time.", "DAYS", low=0, exclude=True
    )


class ReadOptions(Settings):
    """How to read the user's tables."""

    time_unit: Literal["s", "ms", "us", "ns"] | None = flag(
        None, "Read timestamps that are plain numbers in this unit."
    )
    time_zone: str | None = flag(None, "Read naive timestamps in this zone, such as UTC.", "ZONE")
    columns: Mapping[str, str] = flag(
        {},
        "Say what your tables call a column, as in user_id=customer.",
        "KEY=NAME",
        spellings=("--column",),
        example="user_id=customer",
    )


class ListOptions(Settings):
    """The rules for what a list holds, and in which order. The backtest takes these too."""

    max_per: Mapping[str, PositiveInt] = flag(
        {},
        "Allow at most N items in a list to share a value of this column.",
        "COLUMN=N",
        example="category=2",
    )
    reject_unknown_items: bool = flag(False, "Reject rows whose item the model does not know.")
    exclude_seen: bool = flag(False, "Drop items that are in the user's history.")
    only_seen: bool = flag(False, "Keep only the items that are in the user's history.")
    available_by: str | None = flag(
        None, "Match --users to --available on this column, such as a store id.", "COLUMN"
    )
    boost: str | None = flag(None, "Rank by the score times this column, such as margin.", "COLUMN")
    active_since: str | None = flag(
        None, "Keep only the users who have an event since this time.", "TIME", pattern=r"\S"
    )
    top_users: int | None = flag(None, "Keep and rank the best K users for each item.", "K", low=1)
    without_activity: bool = flag(False, "With --top-users, ignore how active each user is.")
    exhaustive: bool = flag(False, "Score every item, instead of retrieving the likely ones.")
    without_popularity: bool = flag(False, "Score an item's lift over its popularity.")
    context: Mapping[str, str] = flag(
        {}, "Give a context feature one value in all rows.", "NAME=VALUE", example="device=phone"
    )

    @field_validator("context", mode="before")
    @classmethod
    def _values_as_text(cls, context: object) -> object:
        return {k: str(v) for k, v in context.items()} if isinstance(context, Mapping) else context


class Options(ListOptions, ReadOptions, Limits):
    """How to score. Each field is the flag of `dien-batch score` with the same name."""

    top_k: int | None = flag(None, "Keep and rank the best K items for each user.", "K", low=1)
    group_by: str | None = flag(
        None, "Make a list per user and value of this column, such as a request id.", "COLUMN"
    )
    nested: bool = flag(False, "Write one row per list, with its items and scores in list columns.")
    explain: int | None = flag(None, "Explain each score with up to N history items.", "N", low=1)
    as_of: str | None = flag(
        None, "Use only events strictly before this time.", "TIME", pattern=r"\S"
    )
    ignore_time: bool = flag(False, "Do not cut a history at its candidate's timestamp.")

    @field_validator("as_of", "active_since", mode="before")
    @classmethod
    def _time_as_text(cls, value: object) -> object:
        from dien_batch.tables import time_as_text  # not at the top, since it loads Arrow

        return time_as_text(value)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.top_users and (self.top_k or self.max_per or self.group_by):
            raise ValueError(
                "--top-users ranks each item's users, while --top-k, --max-per and --group-by "
                "shape each user's list. Run one job for each"
            )
        if (self.max_per or self.group_by) and not self.top_k:
            raise ValueError("--max-per and --group-by shape a list. Give its length with --top-k")
        if self.boost and not (self.top_k or self.top_users):
            raise ValueError("--boost changes ranks, and no score. Give --top-k or --top-users")
        if self.nested and not (self.top_k or self.top_users):
            raise ValueError("--nested gives a row for each list. Give --top-k or --top-users")
        if self.without_activity and not self.top_users:
            raise ValueError("--without-activity is for audiences. Give --top-users")
        if self.only_seen and self.exclude_seen:
            raise ValueError("--only-seen and --exclude-seen leave nothing. Run one job for each")
        return self

    def require_tables(self, users: object, available: object) -> None:
        """Refuse --available-by without the two tables that it joins."""
        if self.available_by and (users is None or available is None):
            raise DienError(
                "--available-by matches users to stock. Give --users and --available, both with "
                f"the column {self.available_by!r}."
            )


class ListTables(Settings):
    """The tables that scoring shares with the backtest."""

    histories: Any = flag(..., "Read this table of events, or of one history per user.", "P")
    users: Any = table_flag("Read user features, and any --available-by column, from this table.")
    available: Any = table_flag("Keep only the items that are in this table.")
    exclude: Any = table_flag("Drop the pairs of user_id and item_id that are in this table.")


class Request(ListTables):
    """The tables, the output and the options of `score` or `predict`."""

    candidates: Any = table_flag(
        "Score the rows of this table: user_id, item_id and any other columns. Without it, "
        "--top-k retrieves candidates from all items."
    )
    for_users: Any = table_flag("Make lists for exactly the users in this table, even new ones.")
    overwrite: bool = flag(False, "Replace an earlier result in --output.")
    output: Any
    options: Options

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Request":
        """Build it from the values of a command's flags."""
        return read_flags(cls, {**flags, "options": read_flags(Options, flags)})


class Devices(Settings):
    """What runs the model."""

    device: Literal["auto", "cpu", "cuda"] = flag(
        "auto", "Run on this device. auto takes a GPU if there is one."
    )
    allow_tf32: bool = flag(False, "On a GPU, allow TF32, which is faster and less precise.")
    engine: Literal["auto", "onnxruntime"] = flag(
        "auto", "Choose what runs a bundle on a CPU. auto takes the fused kernel if it can."
    )


class JobOptions(Settings):
    """The options that only the Beam job has."""

    gpu: str | None = flag(
        None, "On Dataflow, give each worker these GPUs, such as nvidia-l4.", "NAME[:COUNT]"
    )
    bigquery_table: str | None = flag(
        None,
        "Also load the result into this BigQuery table. table$YYYYMMDD replaces one day only.",
        "PROJECT:DATASET.TABLE",
    )
    output_format: Literal["parquet", "delta"] = flag(
        "parquet", "Write a folder of Parquet files, or a Delta table."
    )
    buckets: int | None = flag(
        None,
        "Shuffle the users into this many groups. The default follows the inputs' size.",
        "N",
        low=1,
        high=100_000,
    )


class RelatedOptions(Settings):
    """The options of `related`."""

    kind: Literal["similar", "together"] = flag(
        ..., "List an item's substitutes (similar), or what users choose with it (together)."
    )
    top_k: int = flag(..., "List this many related items for each item.", "K", low=1)
    available: Any = table_flag("List only the items that are in this table.")
    max_per: Mapping[str, PositiveInt] = same_flag(Options, "max_per")
    nested: bool = same_flag(Options, "nested")
    output_format: Literal["parquet", "delta"] = same_flag(JobOptions, "output_format")
    columns: Mapping[str, str] = same_flag(Options, "columns")
    max_shrinkage: float | None = same_flag(Options, "max_shrinkage")
    overwrite: bool = same_flag(Request, "overwrite")


class VectorFlags(Settings):
    """The options of `vectors`, beside the groups that it shares with `score`."""

    histories: Any = table_flag("Write users' vectors from these histories, instead of items'.")
    users: Any = table_flag("Read user features from this table.")
    for_users: Any = table_flag("Write vectors for exactly the users in this table, even new ones.")
    as_of: str | None = same_flag(Options, "as_of")
    active_since: str | None = same_flag(Options, "active_since")
    without_popularity: bool = flag(False, "Leave the items' popularity out of the users' vectors.")
    overwrite: bool = same_flag(Request, "overwrite")


class VectorOptions(Options):
    """With these in place of `Options`, the job writes each user's vector instead of a list."""

    vectors: bool = True


VECTOR_FLAGS = VectorFlags, ReadOptions, Limits, Devices, JobOptions
