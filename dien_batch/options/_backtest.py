"""What users can ask of a backtest, beside what it shares with scoring."""

from typing import Any

from dien_batch.options._flags import flag
from dien_batch.options._scoring import Devices, ListOptions, ListTables, ReadOptions


class BacktestOptions(ListTables):
    """What is judged, and by what. Whatever reads a time, a table or a path checks its type."""

    histories: Any = flag(None, "Event rows, or one list per user.", "P")
    as_of: Any = flag(None, "Play the job from this cut-off on.", "TIME")
    until: Any = flag(None, "End the truth there, and not with the log.", "TIME")
    scored_every: Any = flag(
        None, "How often the job runs; 0 for each next event. By default, as trained.", "PERIOD"
    )
    truth: Any = flag(None, "Or else, user_id and item_id of what users did next.", "P")
    samples: Any = flag(None, "Judge a click model on these labelled impressions.", "P")
    group_by: str | None = flag(None, "Take grouped AUC within each request of a user.", "COLUMN")
    by: str | None = flag(None, "Repeat the figures for each value of a column.", "COLUMN")
    ignore_time: bool = flag(False, "Do not cut histories at the samples' times.")
    negative_rate: float | None = flag(
        None, "The share of the negatives that the samples have kept.", "SHARE", low=0, high=1
    )
    against: Any = flag(None, "Another model. Fail if --model is clearly worse.", "BUNDLE")
    lists: Any = flag(None, "Also judge lists made elsewhere: user_id, item_id and rank.", "P")
    k: int = flag(10, "The length of each list.", "K", low=1, spellings=("-k", "--k", "--top-k"))
    max_users: int = flag(50_000, "Judge a fixed sample of so many users at most.", "N", low=1)
    report: Any = flag(None, "Write a page with charts.", "FILE.html")
    items: Any = flag(None, "An item table, whose text names items in the report.", "P")


BACKTEST_FLAGS = BacktestOptions, ListOptions, ReadOptions, Devices
