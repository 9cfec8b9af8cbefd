"""Click probabilities on KuaiRand, as a nightly job would have given them, beside the rivals'.

    python benchmarks/clicks.py model KUAIRAND WORK
    python benchmarks/clicks.py model KUAIRAND WORK --name pooled --set evolution='"pooled"'
    python benchmarks/clicks.py rival KUAIRAND WORK trees
    python benchmarks/clicks.py table KUAIRAND WORK

KUAIRAND has samples, candidates, events, items and users as Parquet. Each method leaves its scores
for the candidates in WORK, and `table` sets them all beside the default model's.
"""

import tempfile
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import dien_batch
from dien_batch.evaluation import CLICK_METRICS, compare_clicks

from click_rivals import RIVALS, Log

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_WORK = click.Path(file_okay=False, path_type=Path)
_FEATURES = {"event": ["action"], "context": ["tab"]}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=_FOLDER)
@click.argument("work", type=_WORK)
@click.option("--name", default="default", show_default=True)
@click.option("--set", "settings", multiple=True, help="A line of the config's [model].")
@click.option("--negative-rate", default=1.0, help="Train on this share of the negatives.")
@click.option("--seed", default=0)
@click.option("--unrefreshed", is_flag=True, help="Also score with a bundle that nobody refreshes.")
def model(
    folder: Path,
    work: Path,
    name: str,
    settings: Sequence[str],
    negative_rate: float,
    seed: int,
    unrefreshed: bool,
) -> None:
    """Train and export, then `refresh` and `score` once a night."""
    log, own = Log.read(folder), work / name
    is_drawn = np.random.default_rng(0).random(len(log.samples)) < negative_rate
    started = time.process_time()
    dien_batch.train(
        folder / "events.parquet",
        own / "run",
        samples=log.samples[is_drawn | (log.samples["label"] == 1)],
        items=folder / "items.parquet",
        users=folder / "users.parquet",
        config={"features": _FEATURES, "model": tomllib.loads("\n".join(settings))},
        until=log.candidates["timestamp"].min().isoformat(),
        negative_rate=negative_rate,
        seed=seed,
        overwrite=True,
    )
    click.echo(f"Training took {time.process_time() - started:.0f} CPU seconds.")
    dien_batch.export(own / "run", own / "bundle", overwrite=True)

    def scores(bundle: Path, rows: pd.DataFrame, **flags: Any) -> pd.Series:
        rows.assign(row=rows.index).to_parquet(own / "rows.parquet")
        tables = {"histories": folder / "events.parquet", "users": folder / "users.parquet"}
        with tempfile.TemporaryDirectory() as output:
            dien_batch.score(bundle, output, candidates=own / "rows.parquet", **tables, **flags)
            return pd.read_parquet(output).set_index("row")["score"]

    def nightly(refreshes: bool) -> pd.Series:
        parts, bundle = [], own / "bundle"
        for night, (start, rows) in enumerate(log.candidates.groupby("cut_off")):
            flags = {"as_of": start.isoformat(), "overwrite": True}
            if refreshes and night:
                dien_batch.refresh(bundle, own / "fresh", events=folder / "events.parquet", **flags)
                bundle = own / "fresh"
            parts.append(scores(bundle, rows, ignore_time=True, **flags))
        return pd.concat(parts).sort_index()

    np.save(work / f"{name}.npy", nightly(refreshes=True))
    if unrefreshed:
        np.save(work / f"{name}, never refreshed.npy", nightly(refreshes=False))
        exact = scores(own / "bundle", log.candidates).sort_index()
        np.save(work / f"{name}, never refreshed, exact histories.npy", exact)


@main.command()
@click.argument("folder", type=_FOLDER)
@click.argument("work", type=_WORK)
@click.argument("name", type=click.Choice(list(RIVALS)))
def rival(folder: Path, work: Path, name: str) -> None:
    work.mkdir(parents=True, exist_ok=True)
    np.save(work / f"{name}.npy", RIVALS[name](Log.read(folder)))


@main.command()
@click.argument("folder", type=_FOLDER)
@click.argument("work", type=_WORK)
@click.option("--by-day", is_flag=True, help="Take grouped AUC within each day of a user.")
def table(folder: Path, work: Path, by_day: bool) -> None:
    """Each figure, and the default model's minus it, with a 95% interval that is paired by user."""
    rows = Log.read(folder).candidates
    days = rows.groupby(["user_id", "cut_off"]).ngroup().to_numpy() + 1 if by_day else None
    files = [work / "default.npy", *sorted(work.glob("*.npy"))]
    scores = {file.stem: np.load(file) for file in files}
    result = compare_clicks(rows["label"].to_numpy(), scores, rows["user_id"].to_numpy(), days)
    click.echo(f"| method | {' | '.join(CLICK_METRICS.values())} |\n|{' --- |' * 5}")
    for name, figures in result["methods"].items():
        cells = {key: f"{figures[key]:.4f}" for key in CLICK_METRICS}
        for key, gain in result["differences"].get(name, {}).items():
            cells[key] += f" ({gain['mean']:+.4f} ±{np.ptp(gain['interval']) / 2:.4f})"
        click.echo(f"| {name} | {' | '.join(cells.values())} |")


if __name__ == "__main__":
    main()
