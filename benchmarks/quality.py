"""`python -m benchmarks quality`."""

import json
import os
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, stdev
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dien_batch
from benchmarks import shop_lists
from benchmarks.measuring import (
    data_argument,
    print_header,
    print_row,
    run_job,
    work_folder,
    work_option,
)
from benchmarks.public_logs import LOGS, PublicLog, read_tables, some_users

# The `evolution` and `auxiliary` settings of each row in the paper's tables 2 and 4.
_PAPER_VARIANTS = {
    "pooled history": ("pooled", "off"),
    "DIN": ("din", "off"),
    "two GRUs, attention pooling": ("two_grus", "off"),
    "GRU + AIGRU": ("aigru", "off"),
    "GRU + AGRU": ("agru", "off"),
    "GRU + AUGRU": ("augru", "off"),
    "DIEN: AUGRU and auxiliary loss": ("augru", "inner_product"),
}
_NEW_ITEM_SHARE = 0.1
_OLD_MODEL_ENDS, _NEW_MODEL_ENDS = (
    pd.Timestamp("2014-01-01T00:00Z"),
    pd.Timestamp("2014-03-01T00:00Z"),
)

_quick_option = click.option("--quick", is_flag=True, help="A tenth of the users, and one epoch.")


def _tuning_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--validation", is_flag=True, help="Judge within the training data."),
        click.option(
            "--set",
            "settings",
            multiple=True,
            callback=lambda _context, _option, lines: tomllib.loads("\n".join(lines)),
            help="A line of the config's [model]. Repeatable.",
        ),
        click.option("--workers", type=click.IntRange(min=1), default=1, help="For training."),
    ]
    for option in options:
        command = option(command)
    return command


@click.group()
def quality() -> None:
    """How good the lists and scores are. DATA is the folder of public logs."""


@quality.command()
@data_argument
@click.argument("names", nargs=-1, type=click.Choice(list(LOGS)))
@_quick_option
@work_option
@_tuning_options
@click.option("--without", multiple=True, metavar="SIGNAL", help="Keep it from the ranker.")
@click.option(
    "--against", type=click.Path(path_type=Path), help="Compare with this earlier --work."
)
def lists(
    data: Path,
    names: Sequence[str],
    quick: bool,
    work: Path | None,
    validation: bool,
    settings: dict[str, Any],
    workers: int,
    without: Sequence[str],
    against: Path | None,
) -> None:
    """The default model's backtest on each log, beside the baselines and boosted trees."""
    with work_folder(work) as folder, _ranker_without(without):
        for name in names or LOGS:
            click.echo(f"\n## {name}\n")
            log = LOGS[name](data).for_validation() if validation else LOGS[name](data)
            log = replace(log, events=some_users(log.events, quick))
            if log.histories is not None:
                log = replace(log, histories=some_users(log.histories, quick))
            bundle = _train_lists(log, folder / name, quick, settings, workers=workers)
            _backtest_lists(log, bundle, against and against / name / "bundle")


def _ranker_without(signals: Sequence[str]) -> AbstractContextManager[object]:
    """No setting leaves a feature out of the ranker, so this patches a private constant."""
    if not signals:
        return nullcontext()
    from dien_batch.training.next_item import _ranking

    return patch.object(_ranking, "_UNUSED", (*_ranking._UNUSED, *signals))


def _backtest_lists(log: PublicLog, bundle: Path, against: Path | None) -> None:
    from benchmarks.rivals.lists import boosted_trees

    flags: dict[str, Any] = {
        "truth": log.truth,
        "against": against,
        "exclude_seen": log.exclude_seen,
    }
    if log.start is not None:
        period = pd.Timedelta(log.period)
        cut_offs = pd.date_range(log.start, log.end, freq=period, inclusive="left")
        flags |= {"as_of": log.start, "until": log.end, "scored_every": log.period}
        flags["lists"] = boosted_trees(log.events, cut_offs, period, log.exclude_seen)
    histories = log.events if log.histories is None else log.histories
    result = dien_batch.backtest(bundle, histories=histories, k=log.k, max_users=100_000, **flags)

    print_header(
        f"{result['lists']:,} lists of {log.k}", "hit rate", "NDCG", "MRR", "the model's lead"
    )
    for name, method in result["methods"].items():
        # Histories that are prefixes of one session hold each other's answers, which a baseline
        # would count.
        if log.histories is not None and name not in ("model", "against"):
            continue
        lead = result["ndcg_differences"].get(name)
        print_row(
            "boosted trees" if name == "lists" else name,
            f"{method['hit_rate']:.4f}",
            f"{method['ndcg']:.4f} {_margin(method['intervals']['ndcg'])}",
            f"{method['mrr']:.4f}",
            f"{lead['mean']:+.4f} {_margin(lead['interval'])}" if lead else "",
        )


@quality.command()
@data_argument
@_quick_option
@work_option
@_tuning_options
def clicks(
    data: Path,
    quick: bool,
    work: Path | None,
    validation: bool,
    settings: dict[str, Any],
    workers: int,
) -> None:
    """Click probabilities on KuaiRand, beside boosted trees and torch-rechub's DIEN."""
    from benchmarks.rivals.clicks import KuaiRand, boosted_trees, click_figures, torch_rechub

    log = KuaiRand.read(data / "kuairand")
    events, samples, candidates = some_users(log.events, quick), log.samples, log.candidates
    if validation:
        is_late = samples["cut_off"] >= samples["cut_off"].max() - pd.Timedelta(days=1)
        samples, candidates = samples[~is_late], samples[is_late]
    samples, candidates = (x[x["user_id"].isin(events["user_id"])] for x in (samples, candidates))
    log = replace(log, events=events, samples=samples, candidates=candidates)
    rivals = {"boosted trees": boosted_trees}
    if find_spec("torch_rechub"):
        rivals["torch-rechub's DIEN"] = torch_rechub

    with work_folder(work) as folder:
        bundle = _train(
            folder / "kuairand",
            quick,
            events=events,
            samples=samples,
            items=log.items,
            users=log.users,
            until=candidates["timestamp"].min(),
            config={"features": {"event": ["action"], "context": ["tab"]}, "model": settings},
            workers=workers,
        )
        result = dien_batch.backtest(bundle, samples=candidates, histories=events, users=log.users)
        titles = "AUC", "within a user", "log loss", "predicted / observed"
        print_header(f"{len(candidates):,} rows", *titles)
        for name, method in result["methods"].items():
            intervals = method["intervals"].items()
            print_row(
                name, *(f"{method[key]:.4f} {_margin(interval)}" for key, interval in intervals)
            )
    for name, rival in rivals.items():
        print_row(name, *(f"{figure:.4f}" for figure in click_figures(candidates, rival(log))))


@quality.command()
@data_argument
@_quick_option
def sasrec(data: Path, quick: bool) -> None:
    """RecBole's SASRec on Amazon Beauty, as a rival to `lists DATA beauty`."""
    from benchmarks.rivals.training import sasrec_figures

    log = LOGS["beauty"](data)
    figures = sasrec_figures(some_users(log.events, quick), log.truth, epochs=1 if quick else 100)
    print_header("hit rate at 10", "NDCG at 10")
    print_row(*(f"{figure:.4f}" for figure in figures))


@quality.command()
@data_argument
@_quick_option
def new_items(data: Path, quick: bool) -> None:
    """Items that training never saw: a tenth of Amazon Beauty's, which the export adds."""
    log = LOGS["beauty-titles"](data)
    assert log.items is not None
    assert log.truth is not None
    catalog = log.items.sort_values("item_id")
    is_new = np.random.default_rng(0).random(len(catalog)) < _NEW_ITEM_SHARE
    new, events = catalog[is_new][["item_id"]], some_users(log.events, quick)
    truth = log.truth.merge(new).merge(events[["user_id"]].drop_duplicates())
    events = events[~events["item_id"].isin(new["item_id"])]
    histories = events[events["user_id"].isin(truth["user_id"])]
    with work_folder() as work:
        _train_lists(replace(log, events=events, items=catalog[~is_new]), work, quick)
        dien_batch.export(work / "run", work / "whole", items=catalog)
        scorer = dien_batch.Scorer(work / "whole")
        options = dien_batch.Options(top_k=10, exclude_seen=True)
        print_header(f"lists for {len(truth):,} users who chose a new item", "hit rate at 10")
        for name, available in {"of the whole catalog": None, "of new items alone": new}.items():
            scores = scorer.score(None, histories, options=options, available=available)
            print_row(name, f"{len(truth.merge(scores.scored.to_pandas())) / len(truth):.4f}")


@quality.command()
@data_argument
@_quick_option
def retrieval(data: Path, quick: bool) -> None:
    """What retrieval loses and saves on Amazon Beauty, beside scoring every item."""
    log = LOGS["beauty"](data)
    log = replace(log, events=some_users(log.events, quick))
    truth = log.events[["user_id"]].drop_duplicates().merge(log.truth)
    with work_folder() as work:
        bundle = _train_lists(log, work, quick)
        log.events.to_parquet(histories := work / "events.parquet", index=False)
        print_header("the whole job", "rows scored", "seconds", "hit rate at 10", "NDCG at 10")
        for name, flags in {"retrieved": {}, "exhaustive": {"exhaustive": True}}.items():
            usage = run_job(bundle, work, histories=histories, top_k=10, exclude_seen=True, **flags)
            ranks = pd.read_parquet(work / "scored").merge(truth)["rank"]
            print_row(
                name,
                f"{dien_batch.info(work / 'scored')['counts']['rows_read']:,}",
                f"{usage.seconds:.0f}",
                f"{len(ranks) / len(truth):.4f}",
                f"{(1 / np.log2(ranks + 1)).sum() / len(truth):.4f}",
            )


@quality.command()
@data_argument
@_quick_option
def shop(data: Path, quick: bool) -> None:
    """Audiences, complements, and lists under each rule, on Online Retail."""
    events, items, november = read_tables(data / "online-retail", "events", "items", "held_out")
    events = some_users(events, quick)
    november = november[november["user_id"].isin(events["user_id"])]
    with work_folder() as work:
        bundle = _train(work, quick, events=events, items=items, scored_every="30d")
        shop_lists.audiences(bundle, events, november)
        shop_lists.complements(bundle, events, november)
        shop_lists.rules(bundle, events, items)


@quality.command()
@data_argument
@_quick_option
def retraining(data: Path, quick: bool) -> None:
    """Ways to renew a model of Amazon Beauty that is two months old."""
    events, items = read_tables(data / "amazon-beauty", "events", "items")
    events, old, new = some_users(events, quick), _OLD_MODEL_ENDS, _NEW_MODEL_ENDS
    times = events["timestamp"]
    with work_folder() as work:
        warm = {"until": new, "init": work / "run-0"}
        ways: dict[str, tuple[pd.DataFrame, dict[str, Any]]] = {
            "the old model": (events, {"until": old}),
            "`--init`, the new events alone": (events[times >= old], warm),
            "`--init`, the last year": (events[times >= new - pd.Timedelta(days=365)], warm),
            "`--init`, all events": (events, warm),
            "from scratch, all events": (events, {"until": new}),
        }
        print_header("model", "CPU seconds", "hit rate at 10", "NDCG at 10")
        for number, (name, (log, flags)) in enumerate(ways.items()):
            run, bundle, started = work / f"run-{number}", work / "bundle", time.process_time()
            dien_batch.train(log, run, items=items, epochs=1 if quick else None, workers=1, **flags)
            seconds = time.process_time() - started
            dien_batch.export(run, bundle, overwrite=True)
            result = dien_batch.backtest(bundle, histories=events, as_of=new, exclude_seen=True)
            figures = {
                key: (f"{method['hit_rate']:.4f}", f"{method['ndcg']:.4f}")
                for key, method in result["methods"].items()
            }
            print_row(name, f"{seconds:.0f}", *figures["model"])
    for name in ("covisitation", "popular"):
        print_row(name, "", *figures[name])


@quality.command()
@data_argument
@_quick_option
@work_option
@click.option("--seeds", type=click.IntRange(min=2), default=3)
@click.option("--paper-protocol", is_flag=True, help="One target a user, as the authors did it.")
def ablation(data: Path, quick: bool, work: Path | None, seeds: int, paper_protocol: bool) -> None:
    """The DIEN paper's ablation on Amazon Beauty. With --work, it goes on where it was stopped."""
    # The public way to this split, `prepare amazon --paper-protocol`, needs Amazon's raw files.
    from dien_batch.datasets import one_target_each

    names = "events", "items", "candidates"
    tables = {name: pq.read_table(data / "amazon-beauty" / f"{name}.parquet") for name in names}
    if quick:
        users = some_users(tables["events"].to_pandas(), quick)["user_id"].unique()
        for name in ("events", "candidates"):
            tables[name] = tables[name].filter(pc.field("user_id").isin(users))
    if paper_protocol:
        tables = one_target_each(tables, seed=0)
    candidates = tables.pop("candidates")

    def measure(folder: Path, evolution: str, auxiliary: str, seed: int) -> dict[str, Any]:
        if not (file := folder / "metrics.json").exists():
            config = {
                "model": {"evolution": evolution, "auxiliary": auxiliary},
                "training": {"batch_size": 128} if paper_protocol else {},
            }
            bundle = _train(folder, quick, **tables, preset="paper", config=config, seed=seed)
            scores = dien_batch.Scorer(bundle).score(candidates, tables["events"])
            pq.write_table(scores.scored, folder / "scored.parquet")
            file.write_text(json.dumps(dien_batch.evaluate(folder / "scored.parquet")))
        return json.loads(file.read_text())

    with work_folder(work) as root:
        folder = root / ("one-target" if paper_protocol else "every-event")
        aucs = {
            name: [
                measure(folder / "-".join([*x, str(seed)]), *x, seed)["auc"]
                for seed in range(seeds)
            ]
            for name, x in _PAPER_VARIANTS.items()
        }
    print_header("model", "AUC ± standard deviation")
    for name, values in aucs.items():
        print_row(name, f"{mean(values):.4f} ±{stdev(values):.4f}")


@quality.command()
@click.option("--epochs", type=click.IntRange(min=1), default=2)
@click.option("--quick", is_flag=True, help="Take 50 users.")
def recbole(epochs: int, quick: bool) -> None:
    """The plugin beside RecBole's own DIEN on MovieLens-100k, which comes with RecBole."""
    from benchmarks.rivals.recbole import train_and_judge

    print_header("model", "test AUC", "an epoch, seconds", "users ranked a second")
    for model in ("DIEN", "DIENBatch"):
        auc, epoch_seconds, users_per_second = train_and_judge(model, epochs, quick)
        print_row(model, f"{auc:.4f}", f"{epoch_seconds:.1f}", f"{users_per_second:.2f}")


def _train_lists(
    log: PublicLog, folder: Path, quick: bool, model: dict[str, Any] | None = None, workers: int = 1
) -> Path:
    return _train(
        folder,
        quick,
        events=log.events,
        items=log.items,
        until=log.start,
        scored_every=log.period,
        config={"features": log.features, "model": model or {}},
        workers=workers,
    )


def _train(folder: Path, quick: bool, **flags: Any) -> Path:
    """Train `folder/run`, say how long that took, and return its bundle."""
    before = os.times()
    dien_batch.train(output=folder / "run", epochs=1 if quick else None, overwrite=True, **flags)
    *cpu_seconds, seconds = np.subtract(os.times(), before)
    click.echo(f"Training took {seconds:.0f} seconds, and {sum(cpu_seconds):.0f} CPU seconds.")
    dien_batch.export(folder / "run", folder / "bundle", overwrite=True)
    return folder / "bundle"


def _margin(interval: Sequence[float]) -> str:
    return f"±{(interval[1] - interval[0]) / 2:.4f}"
