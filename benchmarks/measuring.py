"""Timing calls and commands, and printing the results as Markdown tables."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

# A child's peak in `getrusage` starts at its parent's, so the child prints its own as it exits.
_LAUNCH = """
import atexit, runpy
atexit.register(lambda: print(*(x for x in open("/proc/self/status") if x.startswith("VmHWM"))))
runpy.run_module("dien_batch", run_name="__main__")
"""
_LOST_BACKTEST = 3  # the exit status of a model that is worse than a baseline; the time still holds

scale_option = click.option(
    "--scale",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    help="Multiply the size of the generated data by this.",
)
rounds_option = click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=1,
    help="Repeat all measurements in turn, and report the medians.",
)
work_option = click.option(
    "--work", type=click.Path(file_okay=False, path_type=Path), help="Keep the models here."
)
data_argument = click.argument(
    "data", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


class Usage(NamedTuple):
    """What a command cost, start-up included."""

    seconds: float
    peak_gb: float


def command_line(*words: object, **flags: object) -> list[str]:
    """A `dien-batch` command. `top_k=10` becomes `--top-k=10`, and `overwrite=True` a bare flag."""
    options = [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in flags.items()
    ]
    return [sys.executable, "-c", _LAUNCH, *map(str, words), *options]


def run_command(*words: object, **flags: object) -> Usage:
    """Run `dien-batch` as a process of its own. Its log is shown only if it fails."""
    started = time.perf_counter()
    process = subprocess.run(command_line(*words, **flags), capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if process.returncode not in (0, _LOST_BACKTEST):
        raise click.ClickException(
            f"dien-batch {words[0]} ended with status {process.returncode}:\n{process.stderr}"
        )
    return Usage(seconds, gb_from_kb(process.stdout.rpartition("VmHWM:")[2].split()[0]))


def run_job(bundle: Path, tables: Path, **flags: Any) -> Usage:
    """`dien-batch score` on the CPU, for the histories and candidates in the folder `tables`."""
    paths = {
        name: tables / name for name in ("histories", "candidates") if (tables / name).exists()
    }
    flags = {"device": "cpu", "output": tables / "scored", "overwrite": True} | paths | flags
    return run_command("score", model=bundle, **flags)


def gb_from_kb(text: str) -> float:
    """Linux's /proc counts memory in units of 1024 bytes."""
    return 1024 * int(text) / 1e9


def seconds_of(call: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - started


@contextmanager
def work_folder(kept: Path | None = None) -> Iterator[Path]:
    """The folder `kept`, or else a temporary one, which TMPDIR can move to a disk with room."""
    with tempfile.TemporaryDirectory(prefix="dien-benchmark-") as temporary:
        folder = kept or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def print_header(*titles: str) -> None:
    click.echo()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


def print_progress(message: str) -> None:
    click.echo(message, err=True)
