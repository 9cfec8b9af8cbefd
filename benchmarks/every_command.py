"""`python -m benchmarks speed commands`: each command, on the command line and in Python."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import dien_batch
from benchmarks.generated import EVENTS_PER_USER, ITEMS, write_candidates, write_items, write_log
from benchmarks.measuring import print_header, print_row, run_command, seconds_of, work_folder

_CANDIDATES = 10  # for each user
_JUDGED_SHARE = 0.05  # of the events, the latest, which training does not see


@dataclass(frozen=True)
class Invocation:
    """One use of a command. `output` is the name of what it writes, if anything."""

    command: str
    arguments: Sequence[object] = ()
    flags: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    variant: str = ""


@click.command()
@click.option(
    "--events",
    "sizes",
    type=click.IntRange(min=2000),
    multiple=True,
    default=[20_000, 1_000_000],
    help="The log's size. Repeatable.",
)
def commands(sizes: Sequence[int]) -> None:
    """Every command, on a small and a large generated log.

    The command line's time is that of a whole process. Python's is that of the call, in this
    process, after its function has been imported. Training runs for one epoch. The commands that
    read no log or run RecBole's slow trainer are timed only once, with the smallest log.
    """
    for size in sorted(sizes):
        with work_folder() as work:
            invocations = [*_main_commands(work, size), *_conversions(work)]
            if size == min(sizes):
                invocations += _slow_commands(work)
            print_header(f"{size:,} events", "command line, s", "peak memory, GB", "Python, s")
            for each in invocations:
                _time_both_ways(each, work)


def _time_both_ways(each: Invocation, work: Path) -> None:
    def flags(prefix: str) -> dict[str, Any]:
        return each.flags | ({"output": work / (prefix + each.output)} if each.output else {})

    words = *each.command.split(), *each.arguments
    usage = run_command(*words, **flags(""))
    in_python = ""
    if function := _function_for(each.command):
        in_python = f"{seconds_of(function, *each.arguments, **flags('python-')):.2f}"
    title = f"`{each.command}`{each.variant and ', '}{each.variant}"
    print_row(title, f"{usage.seconds:.2f}", f"{usage.peak_gb:.2f}", in_python)


def _function_for(command: str) -> Callable[..., object] | None:
    if command != "predict":
        return getattr(dien_batch, command) if command in dien_batch.__all__ else None
    scorer = dien_batch.Scorer

    def predict(model: Path, candidates: Path, histories: Path, output: Path) -> None:
        scores = scorer(model).score(pq.read_table(candidates), pq.read_table(histories))
        pq.write_table(scores.scored, output)

    return predict


def _main_commands(work: Path, size: int) -> list[Invocation]:
    """Write the tables, and return the commands in an order in which each finds its inputs."""
    log, items, candidates = work / "log", work / "items.parquet", work / "candidates.parquet"
    write_log(log, size, ITEMS)
    write_log(work / "impressions", size, ITEMS, labels=True)
    write_items(items, ITEMS)
    write_candidates(work, np.full(size // EVENTS_PER_USER, _CANDIDATES))
    rows = pd.read_parquet(work / "candidates")
    rows.assign(label=rows.index % 5 == 0).to_parquet(candidates)
    cut_off = pd.read_parquet(log)["timestamp"].quantile(1 - _JUDGED_SHARE).floor("D").isoformat()

    run, bundle, fresh = work / "run", work / "bundle", work / "fresh"
    training = {"items": items, "epochs": 1, "until": cut_off}
    given = {"candidates": candidates, "histories": log}
    job, top_ten = {"model": fresh, "histories": log}, {"model": fresh, "top_k": 10}
    return [
        Invocation("train", (), {"events": log, **training}, "run", "lists"),
        Invocation("train", (), {"samples": work / "impressions", **training}, "clicks", "clicks"),
        Invocation("export", [run], {}, "bundle"),
        Invocation("backtest", (), {"model": bundle, "histories": log, "as_of": cut_off}),
        Invocation("refresh", [bundle], {"events": log}, "fresh"),
        Invocation("score", (), job | given, "scored", "given candidates"),
        Invocation("score", (), job | top_ten, "lists", "lists"),
        Invocation("predict", [fresh], given, "predicted.parquet"),
        Invocation("evaluate", [work / "scored"]),
        Invocation("related", (), top_ten | {"kind": "similar"}, "similar", "similar"),
        Invocation("related", (), top_ten | {"kind": "together"}, "together", "together"),
        Invocation("vectors", (), {"model": fresh}, "item-vectors", "items"),
        Invocation("vectors", (), job, "user-vectors", "users"),
        Invocation("info", [fresh]),
    ]


def _conversions(work: Path) -> Iterator[Invocation]:
    """Write the log in each format that a command converts."""
    events, items = pd.read_parquet(work / "log"), pd.read_parquet(work / "items.parquet")
    events["timestamp"] = (events["timestamp"] - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
    (raw := work / "raw").mkdir()

    events.to_csv(raw / "log.csv", index=False)
    yield Invocation("prepare csv", [raw / "log.csv"], {}, "from-csv.parquet")

    reviews, metadata = raw / "reviews.json", raw / "metadata.json"
    in_amazons_names = events.set_axis(["reviewerID", "asin", "unixReviewTime"], axis=1)
    in_amazons_names.to_json(reviews, orient="records", lines=True)
    products = items.astype(str).set_axis(["asin", "category"], axis=1)
    products.to_json(metadata, orient="records", lines=True)
    yield Invocation("prepare json", [reviews], {}, "from-json.parquet")
    yield Invocation("prepare amazon", (), {"reviews": reviews, "metadata": metadata}, "amazon")

    users, movies = (events[name].str.partition("-")[2] for name in ("user_id", "item_id"))
    ratings = {"userId": users, "movieId": movies, "rating": events.index % 5 + 1}
    pd.DataFrame(ratings).join(events["timestamp"]).to_csv(raw / "ratings.csv", index=False)
    films = pd.DataFrame({"movieId": items.index, "title": "A film (2000)", "genres": "Drama"})
    films.to_csv(raw / "movies.csv", index=False)
    yield Invocation("prepare movielens", [raw], {}, "movielens")

    header = ["user_id:token", "item_id:token", "timestamp:float"]
    events.to_csv(raw / "raw.inter", sep="\t", header=header, index=False)
    yield Invocation("recbole convert", (), {"dataset": raw}, "from-recbole")


def _slow_commands(work: Path) -> Iterator[Invocation]:
    if find_spec("recbole"):
        from benchmarks.rivals.recbole import write_checkpoint

        yield Invocation("recbole train", (), {"dataset": work / "raw", "epochs": 1}, "recbole-run")
        checkpoint = write_checkpoint(work / "raw")
        yield Invocation("recbole import", [checkpoint], {"trust_pickle": True}, "imported")
    yield Invocation("check-gpu", (), {"device": "cpu", "seconds": 0})
    yield Invocation("demo")
