"""This checkout beside another, such as a release. The two take turns, and figures are medians.

    git worktree add ../release COMMIT
    python benchmarks/versions.py scoring ../release
    python benchmarks/versions.py training ../release EVENTS.parquet ITEMS.parquet

Each trains and exports its own models. Linux only.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median

import click

import in_memory
from loads import Load, run_job, time_of
from speed import LOADS, STANDARD

_HERE = Path(__file__).resolve().parent.parent
_MAIN = "from dien_batch.cli._main import main; main()"
_JOBS = {
    **{name: LOADS[name] for name in ("standard", "1 candidate a user", "MLP attention")},
    "the default preset": Load(STANDARD.users, preset="default"),
}
_EXISTING = click.Path(exists=True, resolve_path=True, path_type=Path)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("other", type=_EXISTING)
@click.option("--only-model", is_flag=True, help="Skip the whole jobs.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def scoring(other: Path, only_model: bool, rounds: int) -> None:
    """Rows a second. For the model alone, the other's bundle runs on this checkout's engines."""
    with tempfile.TemporaryDirectory() as work:

        def bundle(checkout: Path, load: Load) -> Path:
            with chdir(checkout):
                return load.bundle(Path(work, str(checkout == _HERE)))

        def job(checkout: Path, load: Load, tables: Path) -> float:
            with chdir(checkout):
                return load.rows / run_job(bundle(checkout, load), tables).seconds

        click.echo(f"| | the other | this one | ratio |\n|{' --- |' * 4}")
        cores, checkouts = in_memory.Cores(), (other, _HERE)
        alone = [
            partial(cores.rate, in_memory.graph, bundle(checkout, STANDARD), STANDARD, alone=True)
            for checkout in checkouts
        ]
        limit = partial(in_memory.limit, cores, STANDARD, alone=True)
        *rates, highest = _medians([*alone, limit], rounds)
        _show("the model alone, on one thread", rates)
        click.echo(
            f"| its share of the limit | {rates[0] / highest:.0%} | {rates[1] / highest:.0%} | |"
        )
        for name, load in () if only_model else _JOBS.items():
            load.write(tables := Path(work, name))
            jobs = [partial(job, checkout, load, tables) for checkout in checkouts]
            _show(f"the job: {name}", _medians(jobs, rounds))


@main.command()
@click.argument("other", type=_EXISTING)
@click.argument("events", type=_EXISTING)
@click.argument("items", type=_EXISTING)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def training(other: Path, events: Path, items: Path, rounds: int) -> None:
    """Seconds for `train` with no flags beyond the tables. The two run at once, on two cores.

    Each is thus beside a busy process. The other is held to one thread, which suits it best then.
    """

    def seconds(checkout: Path, threads: str) -> float:
        with tempfile.TemporaryDirectory() as run:
            tables = f"--events={events}", f"--items={items}", f"--output={run}"
            command = [sys.executable, "-c", _MAIN, "train", *tables]
            variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
            variables |= {"OMP_NUM_THREADS": threads} if threads else {}
            return time_of(partial(subprocess.check_call, command, cwd=checkout, env=variables))

    with ThreadPoolExecutor(2) as pool:
        samples = []
        for number in range(1, rounds + 1):
            samples.append(list(pool.map(seconds, (other, _HERE), ("1", ""))))
            _show(f"round {number}", samples[-1])
    _show("training, seconds", [median(own) for own in zip(*samples, strict=True)])


def _medians(measures: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(own) for own in zip(*samples, strict=True)]


def _show(name: str, rates: Sequence[float]) -> None:
    click.echo(f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {rates[1] / rates[0]:.2f} |")


if __name__ == "__main__":
    main()
