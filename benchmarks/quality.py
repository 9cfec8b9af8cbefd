"""Train a default model on each public log, and judge it beside its rivals.

    python benchmarks/quality.py DATA                 every log
    python benchmarks/quality.py DATA globo lastfm    some of them
    python benchmarks/quality.py DATA --quick         a tenth of the users, and one epoch
    python benchmarks/quality.py DATA --validation    the time before the judged one, for tuning

docs/benchmarks.md says what DATA holds. Nothing is set but each log's period and features.
"""

import os
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import pandas as pd

import dien_batch
from dien_batch.evaluation import METHODS, compare_clicks
from dien_batch.training.next_item import _ranking

import click_rivals
import list_rivals

_QUICK_USERS, _LEAST_USERS = 0.1, 50
_LATEST_SESSIONS = 0.04


@dataclass(frozen=True)
class Case:
    """A log of events. It is judged on the time from `start` on, or else on a table of `truth`."""

    events: pd.DataFrame
    period: str
    items: pd.DataFrame | None = None
    start: pd.Timestamp | None = None
    end: pd.Timestamp | None = None
    truth: pd.DataFrame | None = None
    histories: pd.DataFrame | None = None
    """Of the truth's users, if they are not those of the events."""
    exclude_seen: bool = False
    k: int = 10
    features: dict[str, list[str]] = field(default_factory=dict)

    def for_validation(self) -> "Case":
        """As long a time just before, each start of the latest sessions, or the last events."""
        if self.start is not None and self.end is not None:
            return replace(self, start=self.start - (self.end - self.start), end=self.start)
        events = self.events.sort_values("timestamp")
        if self.histories is not None:
            firsts = events.groupby("user_id")["timestamp"].transform("min")
            is_late = firsts > firsts.quantile(1 - _LATEST_SESSIONS)
            late = events[is_late].reset_index(drop=True).reset_index(names="start")
            pairs = late[["user_id", "start"]].merge(late, on="user_id", suffixes=("", "_event"))
            pairs = pairs[pairs["start_event"] < pairs["start"]]
            histories = pairs.assign(user_id=10**7 + pairs["start"])[events.columns]
            truth = late.assign(user_id=10**7 + late["start"])[["user_id", "item_id"]]
            truth = truth[truth["user_id"].isin(histories["user_id"])]
            return replace(self, events=events[~is_late], truth=truth, histories=histories)
        is_last = ~events["user_id"].duplicated(keep="last")
        truth = events[is_last][["user_id", "item_id"]]
        return replace(self, events=events[~is_last], truth=truth, histories=None)


def _timed(start: str, days: int) -> dict[str, Any]:
    return {"start": pd.Timestamp(start), "end": pd.Timestamp(start) + pd.Timedelta(days=days)}


def _cases(data: Path) -> dict[str, Callable[[], Case]]:
    def read(name: str) -> pd.DataFrame:
        return pd.read_parquet(data / f"{name}.parquet")

    def taobao() -> Case:
        names = ["user_id", "item_id", "category", "action", "timestamp"]
        events = pd.read_csv(data / "taobao" / "UserBehavior.csv", names=names).dropna()
        events["timestamp"] = pd.to_datetime(events["timestamp"], unit="s", utc=True)
        last_day = _timed("2017-12-02T16:00Z", 1)
        return Case(events, "1d", k=20, features={"event": ["action"]}, **last_day)

    def retail() -> Case:
        events = pd.concat([read("online-retail/events"), read("online-retail/held_out")])
        return Case(events, "30d", read("online-retail/items"), **_timed("2011-11-01T00:00Z", 30))

    def last_events(name: str, **more: Any) -> Case:
        return Case(read(f"{name}/events"), "0", truth=read(f"{name}/held_out"), **more)

    beauty = "amazon-beauty-ranking"
    return {
        "globo": lambda: Case(
            read("globo/events"), "3h", exclude_seen=True, **_timed("2017-10-09T03:00Z", 3)
        ),
        "lastfm": lambda: Case(
            read("lastfm/events"), "7d", read("lastfm/items"), **_timed("2009-04-02T00:00Z", 28)
        ),
        "online-retail": retail,
        "taobao": taobao,
        "beauty": lambda: last_events(beauty, items=read(f"{beauty}/items"), exclude_seen=True),
        "nowplaying": lambda: last_events(
            "nowplaying", histories=read("nowplaying/histories"), k=20
        ),
        "ml-1m": lambda: last_events("ml-1m", exclude_seen=True),
    }


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("logs", nargs=-1, type=click.Choice([*_cases(Path()), "kuairand"]))
@click.option("--quick", is_flag=True)
@click.option("--validation", is_flag=True)
@click.option("--default-period", is_flag=True, help="Train without --scored-every.")
@click.option("--without", multiple=True, metavar="SIGNAL", help="Keep it from a list's ranker.")
@click.option("--set", "settings", multiple=True, help="A line of the config's [model].")
@click.option("--work", type=click.Path(path_type=Path), help="Keep the models in this folder.")
@click.option("--against", type=click.Path(path_type=Path), help="An earlier --work, for lists.")
@click.option("--workers", type=int, default=1, show_default=True)
def main(
    data: Path,
    logs: Sequence[str],
    quick: bool,
    validation: bool,
    default_period: bool,
    without: Sequence[str],
    settings: Sequence[str],
    work: Path | None,
    against: Path | None,
    workers: int,
) -> None:
    model, cases = tomllib.loads("\n".join(settings)), _cases(data)
    unused = patch.object(_ranking, "_UNUSED", (*_ranking._UNUSED, *without))
    with tempfile.TemporaryDirectory() as temporary, unused:
        for name in logs or [*cases, "kuairand"]:
            folder = (work or Path(temporary)) / name
            flags: dict[str, Any] = {"workers": workers, "epochs": 1 if quick else None}
            click.echo(f"\n## {name}\n")
            if name == "kuairand":
                _judge_clicks(data / name, folder, quick, validation, model, flags)
                continue
            case = cases[name]().for_validation() if validation else cases[name]()
            period = None if default_period else case.period
            other = against and against / name / "bundle"
            _judge_lists(case, folder, quick, model, flags | {"scored_every": period}, other)


def _judge_lists(
    case: Case,
    folder: Path,
    quick: bool,
    model: dict[str, Any],
    flags: dict[str, Any],
    against: Path | None,
) -> None:
    events, config = _some_users(case.events, quick), {"features": case.features, "model": model}
    bundle = _train(
        folder, events=events, items=case.items, until=case.start, config=config, **flags
    )
    judged: dict[str, Any] = {"histories": events, "truth": case.truth, "against": against}
    if case.histories is not None:
        judged["histories"] = _some_users(case.histories, quick)
    if case.start is not None:
        period = pd.Timedelta(case.period)
        cut_offs = pd.date_range(case.start, case.end, freq=period, inclusive="left")
        trees = list_rivals.trees(events, cut_offs, period, case.exclude_seen)
        judged |= {"as_of": case.start, "until": case.end, "scored_every": case.period}
        judged["lists"] = trees
    result = dien_batch.backtest(
        bundle, k=case.k, exclude_seen=case.exclude_seen, max_users=100_000, **judged
    )
    if case.histories is not None:
        # The baselines would count each history's longer copies, which hold its answer.
        result["methods"] = {
            x: y for x, y in result["methods"].items() if x in ("model", "against")
        }

    click.echo(
        f"| {result['lists']:,} lists of {case.k} | hit rate | NDCG | MRR | the model's lead |"
    )
    click.echo(f"|{' --- |' * 5}")
    for name, method in result["methods"].items():
        gain = result["ndcg_differences"].get(name)
        lead = _with_margin(gain["mean"], gain["interval"], "+") if gain else ""
        figures = [f"{method[key]:.4f}" for key in ("hit_rate", "ndcg", "mrr")]
        figures[1] = _with_margin(method["ndcg"], method["intervals"]["ndcg"])
        title = "boosted trees" if name == "lists" else METHODS[name]
        click.echo(f"| {title} | {' | '.join(figures)} | {lead} |")


def _judge_clicks(
    data: Path,
    folder: Path,
    quick: bool,
    validation: bool,
    model: dict[str, Any],
    flags: dict[str, Any],
) -> None:
    log = click_rivals.Log.read(data)
    samples, candidates = log.samples, log.candidates
    if validation:
        is_late = samples["cut_off"] >= samples["cut_off"].max() - pd.Timedelta(days=1)
        samples, candidates = samples[~is_late], samples[is_late]
    events = _some_users(log.events, quick)
    samples, candidates = (x[x["user_id"].isin(events["user_id"])] for x in (samples, candidates))
    log = replace(log, events=events, samples=samples, candidates=candidates)
    start = candidates["timestamp"].min()
    config = {"features": {"event": ["action"], "context": ["tab"]}, "model": model}
    tables = {"events": events, "samples": samples, "items": log.items, "users": log.users}
    bundle = _train(folder, **tables, until=start, config=config, **flags)

    result = dien_batch.backtest(bundle, samples=candidates, histories=events, users=log.users)
    methods = {METHODS[name]: each for name, each in result["methods"].items()}
    labels, users = (candidates[name].to_numpy() for name in ("label", "user_id"))
    scores = {name: rival(log) for name, rival in click_rivals.installed().items()}
    methods |= compare_clicks(labels, scores, users)["methods"]
    click.echo(f"| {len(labels):,} rows | AUC | within a user | log loss | predicted / observed |")
    click.echo(f"|{' --- |' * 5}")
    for name, method in methods.items():
        figures = (_with_margin(method[x], interval) for x, interval in method["intervals"].items())
        click.echo(f"| {name} | {' | '.join(figures)} |")


def _train(folder: Path, **flags: Any) -> Path:
    before = os.times()
    dien_batch.train(output=folder / "run", overwrite=True, **flags)
    *of_cpus, seconds = np.subtract(os.times(), before)
    click.echo(f"Training took {seconds:.0f} seconds, and {sum(of_cpus):.0f} CPU seconds.\n")
    dien_batch.export(folder / "run", folder / "bundle", overwrite=True)
    return folder / "bundle"


def _some_users(events: pd.DataFrame, quick: bool) -> pd.DataFrame:
    users = np.random.default_rng(0).permutation(np.unique(events["user_id"]))
    count = max(int(_QUICK_USERS * len(users)), _LEAST_USERS) if quick else len(users)
    return events[events["user_id"].isin(users[:count])]


def _with_margin(mean: float, interval: Sequence[float], sign: str = "") -> str:
    return f"{mean:{sign}.4f} ±{(interval[1] - interval[0]) / 2:.4f}"


if __name__ == "__main__":
    main()
