"""The options of `train` and `refresh`."""

from typing import Any, Literal

from dien_batch._config import Settings
from dien_batch.options._flags import flag, limit_flag, same_flag, table_flag
from dien_batch.options._scoring import Devices, InputLimits, Limits


class TrainOptions(Settings):
    """The tables to train on, and those settings of the config that also have a flag."""

    events: Any = table_flag(
        "Train on this log of user_id, item_id and timestamp. Without it, --samples is the log."
    )
    items: Any = table_flag("Read item features from this table, by item_id.")
    users: Any = table_flag("Read user features from this table, by user_id.")
    samples: Any = table_flag(
        "Train a click model on this table of user_id, item_id, timestamp and label."
    )
    preset: Literal["default", "paper", "reference"] | None = flag(
        None, "Start from this set of settings."
    )
    config: Any = flag(None, "Override the preset with the settings in this file.", "FILE.toml")
    size: float | None = flag(
        None,
        "Scale a next-item model: 1 is 64 wide, 2 is 128. The default follows the log's size.",
        "FACTOR",
        low=0.125,
        high=8,
    )
    network: Any = flag(None, "Train this subclass of dien_batch.nn.DIEN.", "FILE.py:CLASS")
    epochs: int | None = flag(None, "Train for at most this many epochs.", low=1)
    seed: int | None = flag(None, "Set the random seed. The same seed gives the same run.", low=0)
    until: Any = flag(None, "Train only on rows strictly before this time.", "TIME")
    scored_every: Any = flag(
        None,
        "Train for a scoring job that runs this often, such as 3h, or 0 for before each event. "
        "The default is usually 1d.",
        "PERIOD",
    )
    negative_rate: float | None = flag(
        None, "If negatives were downsampled, give the share that was kept.", "SHARE", low=0, high=1
    )
    ignore_time: bool = flag(False, "Treat every event as earlier than all samples.")
    init: Any = flag(None, "Start from this run's weights and settings.", "RUN")
    scratch: Any = flag(None, "Keep temporary files here, and not in the run's folder.", "FOLDER")
    workers: int | None = flag(
        None, "Train with this many processes. The default is one per core, up to 4.", low=1
    )
    overwrite: bool = flag(False, "Replace an earlier run in --output.")
    device: Literal["auto", "cpu", "cuda"] = same_flag(Devices, "device")


class TrainLimits(InputLimits):
    """`train` refuses tables that exceed one of these limits."""

    max_leaked_labels: float | None = limit_flag("positive labels that leak into a feature")


class RefreshOptions(Settings):
    """The tables that `refresh` updates a bundle from."""

    events: Any = flag(..., "Count the events of this log. Its latest days are enough.", "P")
    items: Any = table_flag("Read the features of new items from this table.")
    as_of: Any = flag(None, "Count only events strictly before this time.", "TIME")
    overwrite: bool = flag(False, "Replace an earlier bundle in --output, which may be BUNDLE.")


class RefreshLimits(Settings):
    """`refresh` refuses a log that exceeds one of these limits."""

    max_skipped_events: float | None = same_flag(Limits, "max_skipped_events")
    max_unknown_values: float | None = same_flag(Limits, "max_unknown_values")
    max_event_shift: float | None = same_flag(Limits, "max_event_shift")
    max_stale_days: float | None = same_flag(Limits, "max_stale_days")
    max_unknown_items: float | None = limit_flag("new items among the log's latest items")
