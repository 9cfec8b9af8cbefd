"""What users can ask of scoring. An option's class decides which commands take it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from dien_batch._config import Settings
from dien_batch._errors import DienError
from dien_batch.options._flags import flag, read_flags


def _limit(what: str) -> Any:
    # A limit changes no score. So dumps leave it out, and a job that was refused reuses its parts.
    return flag(None, f"Accept up to this share of {what}.", "SHARE", low=0, high=1, exclude=True)


class InputLimits(Settings):
    """The limits that training shares with scoring. None is the check's own default."""

    max_rejected: float | None = _limit("rows that cannot be used")
    max_cold_users: float | None = _limit("users without a history")
    max_unknown_items: float | None = _limit("rows with an unknown item")
    max_unknown_values: float | None = _limit("missing or unknown values in a feature")
    max_skipped_events: float | None = _limit("events without a user, an item or a time")


class Limits(InputLimits):
    """What a result must stay within to be published."""

    max_unknown_events: float | None = _limit("events with an unknown item")
    max_event_shift: float | None = _limit("events that differ in kind from the training log")
    max_unmatched: float | None = _limit(
        "ids in --exclude, or --available-by values, that match nothing"
    )
    max_shrinkage: float | None = _limit("users or rows lost, compared with the replaced result")
    max_stale_days: float | None = flag(
        None,
        "Accept a log that ends up to this many days before the as-of time.",
        "DAYS",
        low=0,
        exclude=True,
    )


class ReadOptions(Settings):
    """How to read the user's tables."""

    time_unit: Literal["s", "ms", "us", "ns"] | None = flag(
        None, "Read timestamps that are plain numbers in this unit."
    )
    time_zone: str | None = flag(
        None, "Read timestamps without a time zone in this one, such as UTC.", "ZONE"
    )
    columns: Mapping[str, str] = flag(
        {},
        "Say what your tables call a column, as in user_id=customer.",
        "KEY=NAME",
        spellings=("--column",),
        example="user_id=customer",
    )


class ListOptions(Settings):
    """What shapes a list. The backtest takes these too."""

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
    without_activity: bool = flag(
        False, "With --top-users, rank by the score alone, however active a user is."
    )
    exhaustive: bool = flag(False, "Score every item, instead of retrieving the likely ones.")
    without_popularity: bool = flag(False, "Score an item's lift over its popularity.")
    context: Mapping[str, str] = flag(
        {},
        "Give a context feature the same value in all rows.",
        "NAME=VALUE",
        example="device=phone",
    )

    @field_validator("context", mode="before")
    @classmethod
    def _values_as_text(cls, context: object) -> object:
        return {k: str(v) for k, v in context.items()} if isinstance(context, Mapping) else context


class Options(ListOptions, ReadOptions, Limits):
    """Each field is the flag of the same name; see docs/scoring.md."""

    top_k: int | None = flag(None, "Keep and rank the best K items for each user.", "K", low=1)
    group_by: str | None = flag(
        None, "Make a list per user and value of this column, such as a request id.", "COLUMN"
    )
    nested: bool = flag(False, "Write one row per list, with its items and scores in list columns.")
    explain: int | None = flag(
        None, "Explain each score with up to N items of the user's history.", "N", low=1
    )
    as_of: str | None = flag(
        None, "Use only events strictly before this time.", "TIME", pattern=r"\S"
    )
    ignore_time: bool = flag(False, "Do not cut a history at its candidate's timestamp.")

    @field_validator("as_of", "active_since", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        from dien_batch.tables import time_as_text

        return time_as_text(value)

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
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
        if self.available_by and (users is None or available is None):
            raise DienError(
                "--available-by matches users to stock. Give --users and --available, both with "
                f"the column {self.available_by!r}."
            )


class ListTables(Settings):
    """The tables that lists are made from. Whatever opens one checks its type."""

    histories: Any = flag(
        ..., "Read the users' histories from this table of events, or of one list per user.", "P"
    )
    users: Any = flag(
        None, "Read the users' features and any --available-by column from this table.", "P"
    )
    available: Any = flag(None, "Keep only the items that are in this table.", "P")
    exclude: Any = flag(None, "Drop the pairs of user_id and item_id that are in this table.", "P")


class Request(ListTables):
    """The tables, the output and the options of `score` or `predict`."""

    candidates: Any = flag(
        None,
        "Score the rows of this table: user_id, item_id and any other columns. Without it, "
        "--top-k retrieves candidates from all items.",
        "P",
    )
    for_users: Any = flag(
        None, "Make lists for exactly the users in this table, even new ones.", "P"
    )
    overwrite: bool = flag(False, "Replace an earlier result in --output.")
    output: Any
    options: Options

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Request":
        """From the values of a command's flags, by name."""
        return read_flags(cls, {**flags, "options": read_flags(Options, flags)})

    @property
    def limits(self) -> Limits:
        return self.options


class Devices(Settings):
    """What runs the model."""

    device: Literal["auto", "cpu", "cuda"] = flag(
        "auto", "Run on this device. auto takes a GPU if there is one."
    )
    allow_tf32: bool = flag(
        False, "On a GPU, allow TF32 arithmetic, which is faster and less precise."
    )
    engine: Literal["auto", "onnxruntime"] = flag(
        "auto", "Choose what runs a bundle on a CPU. auto takes the fused kernel if it can."
    )


class JobOptions(Settings):
    """What only the Beam job takes."""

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
