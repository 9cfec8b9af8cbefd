"""The options of `backtest`."""

from typing import Any

from dien_batch.options._flags import flag, same_flag, table_flag
from dien_batch.options._scoring import Devices, ListOptions, ListTables, ReadOptions
from dien_batch.options._training import TrainOptions


class BacktestOptions(ListTables):
    """What to evaluate, and against what. What reads a time or a path checks its type."""

    histories: Any = table_flag("Read this table of events, or of one history per user.")
    as_of: Any = flag(None, "Replay the scoring job from this time on.", "TIME")
    until: Any = flag(None, "Ignore what users did from this time on.", "TIME")
    scored_every: Any = flag(
        None,
        "Replay a job that runs this often, such as 1d, or 0 for before each event. The default "
        "is the period that the model was trained for.",
        "PERIOD",
    )
    truth: Any = table_flag("Take what users did next from this table of user_id and item_id.")
    samples: Any = table_flag("Evaluate a click model on this table of labelled impressions.")
    group_by: str | None = flag(
        None, "Compute grouped AUC per user and value of this column, such as a request.", "COLUMN"
    )
    by: str | None = flag(None, "Also show the metrics for each value of this column.", "COLUMN")
    ignore_time: bool = flag(False, "Give each sample its user's whole history, whatever its time.")
    negative_rate: float | None = same_flag(TrainOptions, "negative_rate")
    against: Any = flag(None, "Also fail if --model is clearly worse than this bundle.", "BUNDLE")
    lists: Any = table_flag("Also evaluate another system's lists: user_id, item_id and rank.")
    k: int = flag(10, "Evaluate lists of K items.", "K", low=1, spellings=("-k", "--k", "--top-k"))
    max_users: int = flag(50_000, "Evaluate a fixed sample of at most N users.", "N", low=1)
    report: Any = flag(None, "Write an HTML report with charts to this file.", "FILE.html")
    items: Any = table_flag("Take the items' names in the report from this item table.")


BACKTEST_FLAGS = BacktestOptions, ListOptions, ReadOptions, Devices
