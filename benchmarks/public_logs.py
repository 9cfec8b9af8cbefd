"""The public logs, and how each is split and judged. docs/benchmarks.md gives their sources."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

_QUICK_SHARE, _QUICK_MIN_USERS = 0.1, 50
_VALIDATION_SESSIONS = 0.04  # the latest, as a share of the events
_FIRST_PREFIX_ID = 10**7  # above every real user's id


@dataclass(frozen=True)
class PublicLog:
    """A log of events. It is judged on the time from `start` to `end`, or else on `truth`."""

    events: pd.DataFrame
    period: str
    """The value of `--scored-every`."""
    items: pd.DataFrame | None = None
    start: pd.Timestamp | None = None
    end: pd.Timestamp | None = None
    truth: pd.DataFrame | None = None
    histories: pd.DataFrame | None = None
    """Of the truth's users, if they are not those of the events."""
    exclude_seen: bool = False
    k: int = 10
    features: dict[str, list[str]] = field(default_factory=dict)

    def for_validation(self) -> "PublicLog":
        """The same kind of split within the training data, on which to choose settings."""
        if self.start is not None and self.end is not None:
            return replace(self, start=self.start - (self.end - self.start), end=self.start)
        events = self.events.sort_values("timestamp")
        if self.histories is not None:
            return self._with_latest_sessions_held_out(events)
        is_last = ~events["user_id"].duplicated(keep="last")
        return replace(self, events=events[~is_last], truth=events[is_last][["user_id", "item_id"]])

    def _with_latest_sessions_held_out(self, events: pd.DataFrame) -> "PublicLog":
        """Each prefix of such a session becomes a new user, whose truth is the next event."""
        starts = events.groupby("user_id")["timestamp"].transform("min")
        is_late = starts > starts.quantile(1 - _VALIDATION_SESSIONS)
        late = events[is_late].reset_index(drop=True).reset_index(names="row")
        pairs = late[["user_id", "row"]].merge(late, on="user_id", suffixes=("", "_of_event"))
        pairs = pairs[pairs["row_of_event"] < pairs["row"]]
        histories = pairs.assign(user_id=_FIRST_PREFIX_ID + pairs["row"])[events.columns]
        truth = late.assign(user_id=_FIRST_PREFIX_ID + late["row"])[["user_id", "item_id"]]
        truth = truth[truth["user_id"].isin(histories["user_id"])]
        return replace(self, events=events[~is_late], truth=truth, histories=histories)


def read_tables(folder: Path, *names: str) -> list[pd.DataFrame]:
    return [pd.read_parquet(folder / f"{name}.parquet") for name in names]


def some_users(events: pd.DataFrame, quick: bool) -> pd.DataFrame:
    """If `quick`, the rows of a tenth of the users, and else all."""
    if not quick:
        return events
    users = np.random.default_rng(0).permutation(np.unique(events["user_id"]))
    count = max(int(_QUICK_SHARE * len(users)), _QUICK_MIN_USERS)
    return events[events["user_id"].isin(users[:count])]


def _days_from(start: str, days: int) -> dict[str, pd.Timestamp]:
    return {"start": pd.Timestamp(start), "end": pd.Timestamp(start) + pd.Timedelta(days=days)}


def _globo(data: Path) -> PublicLog:
    (events,) = read_tables(data / "globo", "events")
    return PublicLog(events, "3h", exclude_seen=True, **_days_from("2017-10-09T03:00Z", 3))


def _lastfm(data: Path) -> PublicLog:
    events, items = read_tables(data / "lastfm", "events", "items")
    return PublicLog(events, "7d", items, **_days_from("2009-04-02T00:00Z", 28))


def _online_retail(data: Path) -> PublicLog:
    earlier, november, items = read_tables(data / "online-retail", "events", "held_out", "items")
    events = pd.concat([earlier, november])
    return PublicLog(events, "30d", items, **_days_from("2011-11-01T00:00Z", 30))


def _taobao(data: Path) -> PublicLog:
    names = ["user_id", "item_id", "category", "action", "timestamp"]
    events = pd.read_csv(data / "taobao" / "UserBehavior.csv", names=names).dropna()
    events["timestamp"] = pd.to_datetime(events["timestamp"], unit="s", utc=True)
    last_day = _days_from("2017-12-02T16:00Z", 1)  # in China
    return PublicLog(events, "1d", k=20, features={"event": ["action"]}, **last_day)


def _beauty(data: Path) -> PublicLog:
    events, items, truth = read_tables(
        data / "amazon-beauty-ranking", "events", "items", "held_out"
    )
    return PublicLog(events, "0", items, truth=truth, exclude_seen=True)


def _beauty_with_titles(data: Path) -> PublicLog:
    (items,) = read_tables(data / "amazon-beauty-ranking", "items_with_titles")
    return replace(_beauty(data), items=items, features={"text": ["title"]})


def _nowplaying(data: Path) -> PublicLog:
    events, histories, truth = read_tables(data / "nowplaying", "events", "histories", "held_out")
    return PublicLog(events, "0", truth=truth, histories=histories, k=20)


def _movielens(data: Path) -> PublicLog:
    events, truth = read_tables(data / "ml-1m", "events", "held_out")
    return PublicLog(events, "0", truth=truth, exclude_seen=True)


LOGS: dict[str, Callable[[Path], PublicLog]] = {
    "globo": _globo,
    "lastfm": _lastfm,
    "online-retail": _online_retail,
    "taobao": _taobao,
    "beauty": _beauty,
    "beauty-titles": _beauty_with_titles,
    "nowplaying": _nowplaying,
    "ml-1m": _movielens,
}
