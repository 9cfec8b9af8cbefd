"""What users can ask of `train` and `refresh`."""

from typing import Any, Literal

from dien_batch._config import Settings
from dien_batch.options._flags import flag, same_flag
from dien_batch.options._scoring import InputLimits, Limits


class TrainOptions(Settings):
    """The tables to learn from, and the settings that have a flag of their own."""

    events: Any = flag(
        None, "user_id, item_id and timestamp. Without it, the samples are the log.", "P"
    )
    items: Any = flag(None, "item_id and item features.", "P")
    users: Any = flag(None, "user_id and profile features.", "P")
    samples: Any = flag(None, "Impressions: user_id, item_id, timestamp and label.", "P")
    preset: Literal["default", "paper", "reference"] | None = flag(
        None, "The settings to start from."
    )
    config: Any = flag(None, "Columns, features and settings, laid over the preset.", "FILE.toml")
    size: float | None = flag(
        None,
        "A list model's size: 1 is 64 wide, 2 is 128. By default it follows the log.",
        "FACTOR",
        low=0.125,
        high=8,
    )
    network: Any = flag(None, "Your subclass of dien_batch.nn.DIEN.", "FILE.py:CLASS")
    epochs: int | None = flag(None, "At most; training may stop sooner.", low=1)
    seed: int | None = flag(None, "The same seed gives the same run.", low=0)
    until: Any = flag(None, "Learn only from what is strictly before this time.", "TIME")
    scored_every: Any = flag(
        None, "How often the job runs, as in 3h; 0 for each next event. Usually 1d.", "PERIOD"
    )
    negative_rate: float | None = flag(
        None, "The share of the negatives that the samples have kept.", "SHARE", low=0, high=1
    )
    ignore_time: bool = flag(
        False, "The histories are earlier than all samples, whatever the times."
    )
    init: Any = flag(None, "Start from this run's weights and settings.", "RUN")
    scratch: Any = flag(
        None, "Where the log's shards go while it trains. By default, the run's folder.", "FOLDER"
    )
    workers: int | None = flag(
        None, "Processes that share each batch. By default one for each core, up to 4.", low=1
    )
    overwrite: bool = flag(False, "Replace an earlier run in --output.")
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "auto takes a GPU if there is one.")


class TrainLimits(InputLimits):
    """What training's tables must stay within."""

    max_leaked_labels: float | None = flag(
        None,
        "Accept up to this share of positives that their inputs give away.",
        "SHARE",
        low=0,
        high=1,
    )


class RefreshOptions(Settings):
    """The log to count."""

    events: Any = flag(..., "The log, or just its latest days.", "P")
    items: Any = flag(None, "item_id and item features, for the items that are new.", "P")
    as_of: Any = flag(None, "Count the events before this time; all, unless it is given.", "TIME")
    overwrite: bool = flag(False, "Replace an earlier bundle in --output, which may be BUNDLE.")


class RefreshLimits(Settings):
    """What the log must stay within to be counted."""

    max_skipped_events: float | None = same_flag(Limits, "max_skipped_events")
    max_unknown_values: float | None = same_flag(Limits, "max_unknown_values")
    max_event_shift: float | None = same_flag(Limits, "max_event_shift")
    max_stale_days: float | None = same_flag(Limits, "max_stale_days")
    max_unknown_items: float | None = flag(
        None, "Accept up to this share of new items among the latest.", "SHARE", low=0, high=1
    )
