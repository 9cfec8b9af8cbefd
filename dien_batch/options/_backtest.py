"""What users can ask of a backtest, beside what it shares with scoring."""

from typing import Any

from dien_batch.options._flags import flag
from dien_batch.options._scoring import Devices, ListOptions, ListTables, ReadOptions


class BacktestOptions(ListTables):
    """What is judged, and by what. Whatever reads a time, a table or a path checks its type."""

    histories: Any = flag(
        None, "Read the users' histories from this table of events, or of one list per user.", "P"
    )
    as_of: Any = flag(None, "Replay the scoring job from this time on.", "TIME")
    until: Any = flag(None, "Ignore what users did from this time on.", "TIME")
    scored_every: Any = flag(
        None,
        "Replay a job that runs this often, such as 1d, or 0 for before each event. The "
        "default is the period that the model was trained for.",
        "PERIOD",
    )
    truth: Any = flag(
        None,
        "Instead of --as-of, take what users did next from this table of user_id and item_id.",
        "P",
    )
    samples: Any = flag(None, "Evaluate a click model on this table of labelled impressions.", "P")
    group_by: str | None = flag(
        None,
        "Compute grouped AUC per user and value of this column, such as a request id.",
        "COLUMN",
    )
    by: str | None = flag(None, "Also show the metrics for each value of this column.", "COLUMN")
    ignore_time: bool = flag(False, "Give each sample its user's whole history, whatever its time.")
    negative_rate: float | None = flag(
        None,
        "If negatives were downsampled, give the share of them that was kept.",
        "SHARE",
        low=0,
        high=1,
    )
    against: Any = flag(
        None, "Compare with this bundle too, and fail if --model is clearly worse.", "BUNDLE"
    )
    lists: Any = flag(
        None, "Also evaluate these lists from another system: user_id, item_id and rank.", "P"
    )
    k: int = flag(
        10, "Evaluate lists of this length.", "K", low=1, spellings=("-k", "--k", "--top-k")
    )
    max_users: int = flag(
        50_000, "Evaluate at most this many users, always the same ones.", "N", low=1
    )
    report: Any = flag(None, "Write an HTML report with charts to this file.", "FILE.html")
    items: Any = flag(None, "Take the items' names in the report from this item table.", "P")


BACKTEST_FLAGS = BacktestOptions, ListOptions, ReadOptions, Devices
