"""`python -m benchmarks memory`. Memory is read from Linux's /proc."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
import pyarrow.parquet as pq

from benchmarks.generated import (
    EVENTS_PER_USER,
    STEPS,
    Load,
    make_bundle,
    write_candidates,
    write_histories,
    write_items,
    write_log,
)
from benchmarks.measuring import (
    Usage,
    command_line,
    gb_from_kb,
    print_header,
    print_row,
    run_command,
    run_job,
    scale_option,
    work_folder,
)

# The model reads only this many events, so that its steady work does not hide the shuffle's growth.
_FEW_STEPS = 10
# Dask runs this in each worker, which adds its peak to a file as it ends.
_REPORT_PEAK = """
import os
def dask_teardown(worker):
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    with open(os.environ["DIEN_PEAKS"], "a") as file:
        print(peak.split()[1], file=file)
"""
# With the default network, an epoch on the largest log would take hours.
_SMALL_NETWORK = """
[model]
embedding_size = 8
state_width = 8
max_history = 5
head_sizes = [16]

[training]
batch_size = 8192
negatives = 2
shared_negatives = 32
"""


@click.group()
def memory() -> None:
    """How peak memory grows with the input, on generated data."""


@memory.command()
@click.option(
    "--runner",
    "runners",
    type=click.Choice(["local", "dask"]),
    multiple=True,
    default=["local", "dask"],
    help="Repeatable.",
)
@scale_option
def job(runners: Sequence[str], scale: float) -> None:
    """The job as its input grows tenfold. A user has 50 events and 10 candidates."""
    print_header("runner", "input rows", "seconds", "µs a row", "launcher, MB", "each worker, MB")
    with work_folder() as work:
        bundle = make_bundle(work, steps=_FEW_STEPS)
        for rows in (round(scale * 20_000_000), round(scale * 200_000_000)):
            Load(users=rows // (STEPS + 10), candidates=10).write(tables := work / str(rows))
            for runner in runners:
                is_local = runner == "local"
                usage, workers = (
                    (run_job(bundle, tables), []) if is_local else _on_dask(bundle, tables)
                )
                shutil.rmtree(tables / "scored")
                print_row(
                    runner,
                    f"{rows:,}",
                    f"{usage.seconds:.1f}",
                    f"{1e6 * usage.seconds / rows:.2f}",
                    f"{1000 * usage.peak_gb:,.0f}",
                    ", ".join(f"{1000 * peak_gb:,.0f}" for peak_gb in workers),
                )


def _on_dask(bundle: Path, tables: Path) -> tuple[Usage, list[float]]:
    """The launcher's usage, and each worker's peak in GB."""
    peaks, script = tables / "peaks", tables / "report_peak.py"
    peaks.write_text("")
    script.write_text(_REPORT_PEAK)
    settings = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(script)]), "DIEN_PEAKS": str(peaks)}
    with patch.dict(os.environ, settings):
        usage = run_job(bundle, tables, runner="DaskRunner")
    return usage, sorted(map(gb_from_kb, peaks.read_text().split()), reverse=True)


@memory.command()
@scale_option
def skew(scale: float) -> None:
    """The job when one user or one item has very many rows."""
    users, heavy = round(scale * 1_000_000), round(scale * 2_000_000)
    print_header("load", "seconds", "peak memory, GB")

    def report(name: str, usage: Usage, tables: Path, expected_rows: int) -> None:
        assert pq.read_table(tables / "scored", columns=["score"]).num_rows == expected_rows
        print_row(name, f"{usage.seconds:.1f}", f"{usage.peak_gb:.2f}")

    with work_folder() as work:
        write_histories(tables := work / "audiences", np.full(users, 10))
        write_items(campaign := work / "campaign.parquet", 20)
        bundle = make_bundle(work, steps=_FEW_STEPS)
        usage = run_job(bundle, tables, available=campaign, top_users=1000)
        report(f"20 items' best 1,000 of {users:,} users", usage, tables, 20 * min(users, 1000))

        # The heavy user's items must all differ, or few of their rows would reach the model.
        items = heavy * 5 // 4
        bundle = make_bundle(work, items=items, steps=_FEW_STEPS)
        for name, (candidates, events) in {
            "candidates": (heavy, 50),
            "events": (100, heavy),
        }.items():
            write_candidates(
                tables := work / name, np.append(np.full(1000, 100), candidates), items
            )
            write_histories(tables, np.append(np.full(1000, 50), events), items)
            usage = run_job(bundle, tables, top_k=10)
            report(f"one user has {heavy:,} {name}", usage, tables, 10 * 1001)


@memory.command()
@scale_option
def bundle(scale: float) -> None:
    """Exporting ten million items, and two jobs at once on that bundle. It needs 17 GB.

    The jobs' memory is their summed proportional set size, which counts a shared page once.
    """
    items = round(scale * 10_000_000)
    with work_folder() as work:
        run, large = make_bundle(work, "default").with_name("run"), work / "large"
        write_items(work / "items.parquet", items)
        export = run_command("export", run, items=work / "items.parquet", output=large)
        size_gb = sum(file.stat().st_size for file in large.iterdir()) / 1e9

        Load(users=round(scale * 20_000), items=items).write(work)
        flags = {
            "histories": work / "histories",
            "candidates": work / "candidates",
            "device": "cpu",
        }
        jobs = [command_line("score", model=large, output=work / name, **flags) for name in "ab"]
        peak_gb = max(
            sum(_read_gb(process / "smaps_rollup", "Pss") for process in running)
            for running in _watch(jobs, interval=0.2)
        )
    print_header("items", "the bundle, GB", "two jobs at their peak, GB", "the export's peak, GB")
    print_row(f"{items:,}", f"{size_gb:.2f}", f"{peak_gb:.2f}", f"{export.peak_gb:.2f}")


@memory.command()
@click.option("--clicks", is_flag=True, help="Train on impressions, and not on events.")
@scale_option
def training(clicks: bool, scale: float) -> None:
    """One epoch of a small network, as the log grows tenfold. It needs 10 GB of disk.

    Memory is the peak of anonymous pages, which leaves out the mapped shards. Disk is their size.
    """
    table, rows, items = ("samples", 2e6, 1e5) if clicks else ("events", 5e6, 1e6)
    catalog = max(round(scale * items), 1000)
    print_header(table, "users", "CPU minutes", "CPU µs a row", "peak memory, GB", "peak disk, GB")
    for count in (round(scale * rows), round(10 * scale * rows)):
        with work_folder() as work:
            write_log(work / "log", count, catalog, labels=clicks)
            write_items(work / "items.parquet", catalog)
            (config := work / "config.toml").write_text(_SMALL_NETWORK)
            paths = {table: work / "log", "items": work / "items.parquet", "output": work / "run"}
            command = command_line(
                "train", **paths, config=config, epochs=1, device="cpu", workers=1
            )
            before, memory_gb, disk_gb = _cpu_seconds_of_children(), 0.0, 0.0
            for number, (process,) in enumerate(_watch([command], interval=0.01)):
                memory_gb = max(memory_gb, _read_gb(process / "status", "RssAnon"))
                if number % 100 == 0:
                    disk_gb = max(disk_gb, _unnamed_files_gb(process))
            seconds = _cpu_seconds_of_children() - before
        print_row(
            f"{count:,}",
            f"{count // EVENTS_PER_USER:,}",
            f"{seconds / 60:.1f}",
            f"{1e6 * seconds / count:.0f}",
            f"{memory_gb:.2f}",
            f"{disk_gb:.1f}",
        )


def _watch(commands: Sequence[list[str]], interval: float) -> Iterator[list[Path]]:
    """Start the commands. Every `interval` seconds, yield the /proc folders of those that run."""
    processes = [subprocess.Popen(each, stdout=subprocess.DEVNULL) for each in commands]
    while running := [each for each in processes if each.poll() is None]:
        yield [Path("/proc", str(each.pid)) for each in running]
        time.sleep(interval)
    if any(each.returncode for each in processes):
        raise click.ClickException("A dien-batch command failed. Its message is above.")


def _read_gb(file: Path, key: str) -> float:
    """A figure of a file in /proc, or 0 if the process has just ended."""
    with suppress(OSError):
        if found := re.search(rf"^{key}:\s+(\d+)", file.read_text(), re.MULTILINE):
            return gb_from_kb(found[1])
    return 0


def _unnamed_files_gb(process: Path) -> float:
    """Training's shards are open files that have no name, so that they vanish with the process."""
    with suppress(OSError):  # the process has just closed one, or ended
        files = [link.stat() for link in (process / "fd").iterdir()]
        return sum({x.st_ino: x.st_size for x in files if not x.st_nlink}.values()) / 1e9
    return 0


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
