"""What users can ask of `train` and `refresh`."""

from typing import Any, Literal

from dien_batch._config import Settings
from dien_batch.options._flags import flag, same_flag
from dien_batch.options._scoring import InputLimits, Limits


class TrainOptions(Settings):
    """The tables to learn from, and the settings that have a flag of their own."""

    events: Any = flag(
        None,
        "Train on this log of user_id, item_id and timestamp. Without it, histories come from "
        "--samples.",
        "P",
    )
    items: Any = flag(None, "Read item features from this table, by item_id.", "P")
    users: Any = flag(None, "Read user features from this table, by user_id.", "P")
    samples: Any = flag(
        None, "Train a click model on this table of user_id, item_id, timestamp and label.", "P"
    )
    preset: Literal["default", "paper", "reference"] | None = flag(
        None, "Start from this set of settings."
    )
    config: Any = flag(
        None,
        "Read columns, features and settings from this file. They override the preset.",
        "FILE.toml",
    )
    size: float | None = flag(
        None,
        "Scale a next-item model: 1 gives embeddings of width 64, and 2 of 128. The default "
        "follows the log's size.",
        "FACTOR",
        low=0.125,
        high=8,
    )
    network: Any = flag(None, "Train this subclass of dien_batch.nn.DIEN.", "FILE.py:CLASS")
    epochs: int | None = flag(None, "Train for at most this many epochs.", low=1)
    seed: int | None = flag(
        None, "Seed the random numbers. The same seed gives the same run.", low=0
    )
    until: Any = flag(None, "Train only on rows strictly before this time.", "TIME")
    scored_every: Any = flag(
        None,
        "Train for a scoring job that runs this often, such as 3h, or 0 for before each "
        "event. The default is usually 1d.",
        "PERIOD",
    )
    negative_rate: float | None = flag(
        None,
        "If negatives were downsampled, give the share of them that was kept.",
        "SHARE",
        low=0,
        high=1,
    )
    ignore_time: bool = flag(False, "Treat every event as earlier than all samples.")
    init: Any = flag(None, "Start from this run's weights and settings.", "RUN")
    scratch: Any = flag(
        None, "Keep temporary files in this folder, instead of the run's.", "FOLDER"
    )
    workers: int | None = flag(
        None, "Train with this many processes. The default is one per core, up to 4.", low=1
    )
    overwrite: bool = flag(False, "Replace an earlier run in --output.")
    device: Literal["auto", "cpu", "cuda"] = flag(
        "auto", "Run on this device. auto takes a GPU if there is one."
    )


class TrainLimits(InputLimits):
    """What training's tables must stay within."""

    max_leaked_labels: float | None = flag(
        None,
        "Accept up to this share of positive labels that leak into a feature.",
        "SHARE",
        low=0,
        high=1,
    )


class RefreshOptions(Settings):
    """The log to count."""

    events: Any = flag(..., "Count the events of this log. Its latest days are enough.", "P")
    items: Any = flag(None, "Read the features of new items from this table.", "P")
    as_of: Any = flag(None, "Count only events strictly before this time.", "TIME")
    overwrite: bool = flag(False, "Replace an earlier bundle in --output, which may be BUNDLE.")


class RefreshLimits(Settings):
    """What the log must stay within to be counted."""

    max_skipped_events: float | None = same_flag(Limits, "max_skipped_events")
    max_unknown_values: float | None = same_flag(Limits, "max_unknown_values")
    max_event_shift: float | None = same_flag(Limits, "max_event_shift")
    max_stale_days: float | None = same_flag(Limits, "max_stale_days")
    max_unknown_items: float | None = flag(
        None,
        "Accept up to this share of new items among the log's latest items.",
        "SHARE",
        low=0,
        high=1,
    )
