"""What the terminal shows while a command works: its progress, and no library's warnings."""

import logging
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress

_BAR_SECONDS, _LINE_SECONDS = 0.5, 30  # between updates of the bar, and between lines of the log
_POLLS_PER_LINE = 10  # so that the estimate knows when progress was made
_log = logging.getLogger(__name__)


@contextmanager
def show_progress(
    task: str,
    done: Callable[[], float],
    total: Callable[[], float] = lambda: 1,
    first_wave: float = math.inf,
) -> Iterator[None]:
    """A bar if standard error is a terminal, and otherwise a line in the log twice a minute.

    Args:
        done: how much of the work is done, or 0 if that is not known. Another thread calls it.
        total: how much there is in all, which may be a forecast that changes.
        first_wave: how many units the workers take on at once. Their time includes start-up, such
            as reading the inputs, so it is left out of the estimate as soon as possible.
    """
    console = Console(stderr=True, force_jupyter=False)
    interval = _BAR_SECONDS if console.is_terminal else _LINE_SECONDS / _POLLS_PER_LINE
    bar = Progress("{task.description}", BarColumn(), "{task.fields[status]}", console=console)
    row, estimate = bar.add_task(task, total=1, status=""), _TimeLeft(done(), first_wave)
    started = logged = time.monotonic()
    own_thread = threading.current_thread()

    def refresh() -> RenderableType:
        nonlocal logged
        if threading.current_thread() is not own_thread:  # Live also calls it on entry and exit
            with suppress(OSError):  # `done` may count files that are being removed
                now = time.monotonic()
                status = estimate.update(done(), total(), now - started)
                bar.update(row, completed=estimate.share, status=status)
                if not console.is_terminal and now - logged >= _LINE_SECONDS:
                    logged = now
                    _log.info(f"{task}: {status}.")
        return bar

    with Live(
        get_renderable=refresh, refresh_per_second=1 / interval, transient=True, console=console
    ):
        yield


class _TimeLeft:
    """Estimates the time left. The pace changes only on progress, so a pause does not slow it."""

    def __init__(self, done: float, first_wave: float = math.inf) -> None:
        self.share = self._pace = 0.0  # the pace is in seconds per unit of work
        self._done = self._first = done
        self._seconds, self._first_wave = 0.0, first_wave
        self._after_first_wave: tuple[float, float] | None = None
        """The work done and the seconds passed, when the first wave was seen to have ended."""

    def update(self, done: float, total: float, seconds: float) -> str:
        """The status to show, given the work done after so many seconds."""
        if done > self._done:
            self._advance(done, seconds)
        if self._done == 0:
            return f"{_duration(seconds)} so far"
        self.share, end = self._done / total, self._seconds + self._pace * (total - self._done)
        left = "time left not known"
        if end > seconds or self.share >= 1:
            left = f"about {_duration(max(end - seconds, 0))} left"
        return f"{self.share:.0%} done in {_duration(seconds)}, {left}"

    def _advance(self, done: float, seconds: float) -> None:
        """Update the pace. Once a second wave has ended, measure it from the end of the first."""
        self._done, self._seconds = done, seconds
        if self._after_first_wave is None and done - self._first >= self._first_wave:
            self._after_first_wave = done, seconds
        before, since = self._first, 0.0
        if self._after_first_wave and done - self._after_first_wave[0] >= self._first_wave:
            before, since = self._after_first_wave
        self._pace = (seconds - since) / (done - before)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def without_warnings() -> Iterator[None]:
    """For calls into a library whose warnings mean nothing to our users."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
