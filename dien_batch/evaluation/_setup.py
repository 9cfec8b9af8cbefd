"""What a backtest of lists and one of clicks both start from, and both end with."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from dien_batch._config import Columns, TrainingConfig
from dien_batch._errors import DienError
from dien_batch._terminal import show_progress
from dien_batch.options import Options
from dien_batch.scoring import (
    Bundle,
    Counts,
    Engine,
    Hardware,
    Measure,
    compare_log,
    count_log,
    cpu_cores,
    open_engine,
)
from dien_batch.tables import Clock, EventColumns, Histories, Indices, Table, Times

_Known = TypeVar("_Known")
_Result = TypeVar("_Result")
_IN_TRAINING = {"skipped_events": "skipped_events", "skipped_samples": "rejected"}
_log = logging.getLogger(__name__)


def on_all_cores(
    title: str,
    run: Callable[[_Known, Indices], _Result],
    steps: Iterable[tuple[_Known, Indices]],
    batch_size: int,
    total: int,
) -> Iterator[_Result]:
    """A step is what was known at a cut-off, and its rows. That is large, so few run ahead."""
    running: deque[Future[_Result]] = deque()
    done = 0
    with ThreadPoolExecutor(cpu_cores()) as pool, show_progress(title, lambda: done / total):
        for known, rows in steps:
            for batch in np.array_split(rows, len(rows) // batch_size + 1):
                running.append(pool.submit(run, known, batch))
                done += len(batch)
                if len(running) > cpu_cores():
                    yield running.popleft().result()
        yield from (each.result() for each in running)


@dataclass(frozen=True)
class Setup:
    """The models, and how their tables are read."""

    bundles: Mapping[str, Bundle]
    """Under "model", and maybe under "against"."""
    options: Options
    hardware: Hardware
    users: Table | None
    until_text: str | None
    scored_every: str | None
    """The flag. Without it, the model's own period is played."""

    def __post_init__(self) -> None:
        if self.as_of and self.until and not self.as_of.before(self.until)[0]:
            raise DienError("--until is not after --as-of, so nothing is left. Give a later time.")

    @property
    def model(self) -> Bundle:
        return self.bundles["model"]

    @property
    def columns(self) -> Columns:
        return self.model.encoders.spec.columns.updated(self.options.columns, "--column")

    @property
    def clock(self) -> Clock:
        return self.model.encoders.spec.clock(self.options.time_unit, self.options.time_zone)

    @property
    def as_of(self) -> Times | None:
        text = self.options.as_of
        return None if text is None else self.clock.parse(text, "--as-of")

    @property
    def until(self) -> Times | None:
        return None if self.until_text is None else self.clock.parse(self.until_text, "--until")

    @property
    def period(self) -> float:
        """Of a backtest of clicks."""
        given = TrainingConfig().updated({"scored_every": self.scored_every}, "the options").period
        return self.model.encoders.spec.scored_every if given is None else given

    def options_of(self, name: str) -> Options:
        """The other model may have fewer context features than --context gives."""
        own = {field.spec.name.casefold() for field in self.bundles[name].encoders.context}
        given = self.options.context
        context = {key: given[key] for key in given if name == "model" or key.casefold() in own}
        return self.options.model_copy(update={"context": context})

    def engine(self, name: str) -> Engine:
        return open_engine(self.bundles[name], self.hardware)

    def latest_trained(self, name: str) -> Times | None:
        """The time of the latest event that a model's training saw, if it recorded one."""
        text = self.bundles[name].manifest.latest_event
        return None if text is None else self.clock.parse(text, f"the latest event of --{name}")

    def doubt_skipped(self, *measures: Measure) -> list[str]:
        """Where a job would refuse so many unusable rows, figures on the others say little."""
        usual = self.model.encoders.seen.unknown_rates
        judged = (replace(each, usual=usual.get(_IN_TRAINING[each.check])) for each in measures)
        return [
            f"{each.describe()}. Check those columns of the {each.detail} table for nulls and for "
            "their types, or leave out rows that are meant to have none."
            for each in judged
            if each.value > each.default_limit()
        ]

    def doubt_log(self, name: str, histories: Histories, layout: EventColumns) -> list[str]:
        """A job would refuse another kind of log than the model was trained on."""
        encoders = self.bundles[name].encoders
        count_log(counts := Counts(), encoders, histories, layout)
        return [
            f"For --{name}, {each.describe()}. {each.fix}."
            for each in compare_log(counts, encoders.seen.unknown_rates)
            if each.value > each.default_limit()
        ]

    def warn_unchecked(self, name: str) -> None:
        _log.warning(
            f"Cannot tell whether --{name} was trained on the answers: it does not record "
            "enough of what it was trained on. Train it again with this release."
        )


@dataclass(frozen=True)
class Judgement:
    """What a backtest found."""

    figures: dict[str, Any]
    worse_than: list[str]
    """The methods that the model is clearly worse than."""
    leaks: list[str]
    """How a model has seen the answers, each with its fix."""
    doubts: list[str]
    """Other reasons not to trust the figures."""
    render: Callable[[Mapping[str, Any]], str]
    """The report, from the whole result."""
