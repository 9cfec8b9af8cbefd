"""`python -m benchmarks speed`."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq

import dien_batch
from benchmarks.every_command import commands
from benchmarks.generated import STEPS, Load, make_bundle, write_histories, write_items
from benchmarks.measuring import (
    Usage,
    data_argument,
    print_header,
    print_progress,
    print_row,
    rounds_option,
    run_command,
    run_job,
    scale_option,
    seconds_of,
    work_folder,
    work_option,
)
from benchmarks.public_logs import read_tables, some_users
from benchmarks.rivals.scoring import PEERS, PeerPool

# Each is large enough that the job's start-up takes about a tenth of its time, or less.
LOADS = {
    "standard": Load(users=200_000),
    "one-candidate": Load(users=2_000_000, candidates=1),
    "one-candidate-nested": Load(users=2_000_000, candidates=1, nested=True),
    "large-catalog": Load(users=200_000, items=1_000_000),
    "default-model": Load(users=200_000, preset="default"),
}
_REQUESTS = 200  # the time for one user is the median of this many calls


@click.group(commands=[commands])
def speed() -> None:
    """How long scoring, training and the other commands take. Run these on an idle machine."""


@speed.command()
@click.option(
    "--load",
    "names",
    type=click.Choice(list(LOADS)),
    multiple=True,
    default=list(LOADS)[:3],
    help="Repeatable.",
)
@click.option(
    "--peer",
    "peers",
    type=click.Choice([*PEERS, "none"]),
    multiple=True,
    default=list(PEERS),
    help="Repeatable.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="For the job.")
@click.option("--engine", type=click.Choice(["auto", "onnxruntime"]), default="auto")
@rounds_option
@scale_option
def job(
    names: Sequence[str], peers: Sequence[str], device: str, engine: str, rounds: int, scale: float
) -> None:
    """The whole job on given candidates, beside other DIENs in memory.

    A peer scores each row by itself, so its rate is the same under every load.
    """
    loads = {x: replace(LOADS[x], users=max(round(scale * LOADS[x].users), 1)) for x in names}
    hardware: dict[str, Any] = {"device": device, "engine": engine}
    rates, usages, latencies = defaultdict(list), defaultdict(list), {}
    with work_folder() as work, PeerPool() as pool:
        # The peers come first, so that a missing package stops the command at once.
        batch_sizes = {peer: pool.best_batch_size(peer) for peer in peers if peer != "none"}
        bundles = {x: make_bundle(work, load.preset, load.items) for x, load in loads.items()}
        for name, load in loads.items():
            print_progress(f"Writing the tables of {name}")
            load.write(work / name)
            replace(load, users=1).write(one_user := work / f"{name}-one-user")
            scorer = dien_batch.Scorer(bundles[name], **hardware)
            tables = [pq.read_table(one_user / table) for table in ("candidates", "histories")]
            latencies[name] = _milliseconds([partial(scorer.score, *tables)] * _REQUESTS)
        for number in range(1, rounds + 1):
            for peer, batch_size in batch_sizes.items():
                rates[peer].append(rate := pool.rate(peer, batch_size))
                print_progress(f"Round {number}, {peer}: {rate:,.0f} rows/s")
            for name in loads:
                usages[name].append(usage := run_job(bundles[name], work / name, **hardware))
                print_progress(f"Round {number}, {name}: {usage.seconds:.1f} s")

    if rates:
        print_header("peer, in memory", "batch size", "rows/s")
    for peer, batch_size in batch_sizes.items():
        print_row(peer, batch_size, f"{median(rates[peer]):,.0f}")
    fastest = max(map(median, rates.values()), default=None)
    titles = "rows", "seconds", "rows/s", "over the fastest peer", "peak memory, GB"
    print_header("load", *titles, "`Scorer.score` for one user, ms")
    for name, load in loads.items():
        seconds, peak_gb = _typical(usages[name])
        print_row(
            name,
            f"{load.rows:,}",
            f"{seconds:.1f}",
            f"{load.rows / seconds:,.0f}",
            f"{load.rows / seconds / fastest:.1f}" if fastest else "",
            f"{peak_gb:.2f}",
            f"{latencies[name]:.1f}",
        )


@speed.command()
@click.option(
    "--items",
    "catalogs",
    type=click.IntRange(min=1000),
    multiple=True,
    default=[10_000, 1_000_000],
    help="The catalog's size. Repeatable.",
)
@click.option("--users", type=click.IntRange(min=_REQUESTS), default=50_000)
@rounds_option
@work_option
def lists(catalogs: Sequence[int], users: int, rounds: int, work: Path | None) -> None:
    """The default model's lists of ten: as a job, for one user, and of related items.

    Most of the time goes into training the models, which --work keeps for the next run.
    """
    options = dien_batch.Options(top_k=10, exclude_seen=True)
    usages, latencies = defaultdict(list), {}
    with work_folder(work) as root:
        folders = {items: root / f"{users}-{items}" for items in catalogs}
        for items, folder in folders.items():
            if not (folder / "bundle").exists():
                _train_on_histories(folder, users, items)
            scorer = dien_batch.Scorer(folder / "bundle", device="cpu")
            events = pq.read_table(folder / "histories").sort_by("user_id")
            histories = [events.slice(user * STEPS, STEPS) for user in range(_REQUESTS)]
            latencies[items] = _milliseconds(
                [partial(scorer.score, None, history, options=options) for history in histories]
            )
        for _ in range(rounds):
            for items, folder in folders.items():
                bundle = folder / "bundle"
                usages[items, "score"].append(run_job(bundle, folder, top_k=10, exclude_seen=True))
                for kind in ("similar", "together"):
                    usage = run_command(
                        "related", model=bundle, kind=kind, top_k=10, output=folder / kind
                    )
                    usages[items, f"related --kind {kind}"].append(usage)
                    shutil.rmtree(folder / kind)

    print_header("items", "command", "seconds", "ms a list", "peak memory, GB")
    for (items, name), own in usages.items():
        seconds, peak_gb = _typical(own)
        each = 1000 * seconds / (users if name == "score" else items)
        print_row(f"{items:,}", f"`{name}`", f"{seconds:.1f}", f"{each:.3f}", f"{peak_gb:.2f}")
    print_header("items", "`Scorer.score` for one user's list, ms")
    for items, milliseconds in latencies.items():
        print_row(f"{items:,}", f"{milliseconds:.1f}")


def _train_on_histories(folder: Path, users: int, items: int) -> None:
    """Retrieval's work depends on what training has counted, so the model sees the whole log."""
    print_progress(f"Training a model of {items:,} items")
    write_histories(folder, np.full(users, STEPS), items)
    write_items(folder / "items.parquet", items)
    tables = {"events": folder / "histories", "items": folder / "items.parquet"}
    run_command("train", **tables, size=1, epochs=1, output=folder / "run", overwrite=True)
    run_command("export", folder / "run", output=folder / "bundle")


@speed.command()
@data_argument
@click.option("--quick", is_flag=True, help="Take a tenth of the users.")
def training(data: Path, quick: bool) -> None:
    """An epoch of the paper preset on Amazon Beauty, beside torch-rechub's DIEN.

    Ours is the time between the ends of two epochs, so it includes validation and a checkpoint.
    The rival's is that of its training steps alone, on as many threads.
    """
    import torch

    from benchmarks.rivals.training import rechub_epoch_seconds

    events, items = read_tables(data / "amazon-beauty", "events", "items")
    events, epochs = some_users(events, quick), []
    with work_folder() as work:
        dien_batch.train(
            events,
            work / "run",
            items=items,
            preset="paper",
            epochs=2,
            workers=1,
            device="cpu",
            on_epoch=lambda _: epochs.append((time.perf_counter(), torch.get_num_threads())),
        )
    (start, _), (end, threads) = epochs
    torch.set_num_threads(threads)
    ours, theirs = end - start, rechub_epoch_seconds(events, items)
    print_header("threads", "dien-batch, seconds", "torch-rechub, seconds", "times as fast")
    print_row(threads, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}")


def _milliseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of the calls."""
    return 1000 * median(map(seconds_of, calls))


def _typical(usages: Sequence[Usage]) -> Usage:
    """The median time of several rounds, and their highest peak."""
    return Usage(median(each.seconds for each in usages), max(each.peak_gb for each in usages))
