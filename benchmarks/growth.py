"""The job's time for each row, and its peak memory, at two sizes: locally and on Dask.

    python benchmarks/growth.py WORK [--rows 20000000] [--runner local]

A user has 50 events and 10 candidates, and the model reads only ten events, so that its steady work
does not hide how the shuffle grows. WORK keeps the tables for the next run. Linux only.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click
import numpy as np

from loads import Load, run_job, write_rows

_GROWTH, _EVENTS, _CANDIDATES = 10, 50, 10
_RUNNERS = "local", "Dask"
# Dask runs this in each worker. Linux's own peak, since sampling could miss it.
_REPORT_PEAK = """
import os
def dask_teardown(worker):
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    with open(os.environ["DIEN_PEAKS"], "a") as file:
        print(peak.split()[1], file=file)
"""


class Run(NamedTuple):
    """What one job cost."""

    seconds: float
    launcher_bytes: float
    worker_bytes: list[float]
    """Largest first. The local runner has only its launcher."""


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option(
    "--rows", type=click.IntRange(min=1000), default=20_000_000, help="At the small size."
)
@click.option("--runner", "runners", type=click.Choice(_RUNNERS), multiple=True, default=_RUNNERS)
def main(work: Path, rows: int, runners: tuple[str, ...]) -> None:
    bundle = Load(users=1, steps=10).bundle(work)
    tables = {size: _tables(work, size) for size in (rows, _GROWTH * rows)}
    click.echo("| runner | input rows | seconds | µs a row | launcher, MB | each worker, MB |")
    click.echo(f"|{' --- |' * 6}")
    for runner in runners:
        for size, folder in tables.items():
            run = _measure(runner, bundle, folder)
            workers = ", ".join(f"{peak / 1e6:,.0f}" for peak in run.worker_bytes)
            click.echo(
                f"| {runner} | {size:,} | {run.seconds:.1f} | {1e6 * run.seconds / size:.2f} "
                f"| {run.launcher_bytes / 1e6:,.0f} | {workers} |"
            )


def _tables(work: Path, rows: int) -> Path:
    folder, users = work / str(rows), rows // (_EVENTS + _CANDIDATES)
    if not (folder / "written").exists():
        write_rows(folder / "histories", np.full(users, _EVENTS), timed=True)
        write_rows(folder / "candidates", np.full(users, _CANDIDATES), timed=False)
        (folder / "written").touch()
    return folder


def _measure(runner: str, bundle: Path, tables: Path) -> Run:
    shutil.rmtree(tables / "scored", ignore_errors=True)
    if runner == "local":
        return Run(*run_job(bundle, tables), [])
    peaks, script = tables / "peaks", tables / "report_peak.py"
    peaks.write_text("")
    script.write_text(_REPORT_PEAK)
    settings = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(script)]), "DIEN_PEAKS": str(peaks)}
    with patch.dict(os.environ, settings):
        usage = run_job(bundle, tables, "--runner=DaskRunner")
    return Run(*usage, sorted((1024 * int(kb) for kb in peaks.read_text().split()), reverse=True))


if __name__ == "__main__":
    main()
