"""What the backtests of lists and of clicks share: their models and flags, and their result."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from dien_batch._config import DAY, PRESETS
from dien_batch._errors import DienError
from dien_batch._terminal import show_progress
from dien_batch.evaluation._queries import unit_in_seconds
from dien_batch.options import BacktestOptions, Options
from dien_batch.scoring import Bundle, Hardware, cpu_cores
from dien_batch.tables import Indices, Table, Times, Timing, require_column, time_as_text

_State = TypeVar("_State")
_Result = TypeVar("_Result")


class Setup:
    """The bundles, named "model" and maybe "against", and the options of the job to replay."""

    def __init__(
        self,
        bundles: Mapping[str, Bundle],
        options: Options,
        hardware: Hardware,
        flags: BacktestOptions,
    ) -> None:
        self.bundles, self.options, self.hardware = bundles, options, hardware
        self.encoders = bundles["model"].encoders
        self.columns = self.encoders.spec.columns.updated(options.columns, "--column")
        self.clock = self.encoders.spec.clock(options.time_unit, options.time_zone)
        self.users: Table | None = flags.users
        self.until_text = None if flags.until is None else str(time_as_text(flags.until))
        self.as_of = self._parse_time(options.as_of, "--as-of")
        self.until = self._parse_time(self.until_text, "--until")
        if self.as_of and self.until and not self.as_of.before(self.until)[0]:
            raise DienError("--until is not after --as-of, so nothing is left. Give a later time.")
        stated = {"training": {"scored_every": flags.scored_every}}
        self.config = PRESETS["default"].updated(stated, "the options")
        """Its `training.period` is --scored-every in seconds, or None for the model's own."""

    def options_of(self, name: str) -> Options:
        """The other model may have fewer context features than --context gives."""
        known = {field.spec.name.casefold() for field in self.bundles[name].encoders.context}
        given = self.options.context
        context = {key: given[key] for key in given if name == "model" or key.casefold() in known}
        return self.options.model_copy(update={"context": context})

    def trained_until(self, name: str) -> Times | None:
        """The time of the latest event that a model was trained on, if it recorded one."""
        latest = self.bundles[name].manifest.latest_event
        return self._parse_time(latest, f"the latest event of --{name}")

    def require_columns(self, table: Table, *keys: str) -> list[str]:
        """A table's names for columns such as "user_id", which --column may have changed."""
        return [require_column(table.schema, getattr(self.columns, x), x, table.role) for x in keys]

    def read_times(self, table: pa.Table, column: str, role: str) -> Times:
        return self.clock.read(table[column], f"column {column!r} of the {role}")

    def _parse_time(self, text: str | None, name: str) -> Times | None:
        return None if text is None else self.clock.parse(text, name)


class Judgement(NamedTuple):
    """What either kind of backtest found."""

    figures: dict[str, Any]
    worse_than: list[str]  # the methods that clearly beat the model
    leaks: list[str]  # how a model has seen the answers, each with its fix
    problems: list[str]  # other reasons not to believe the figures
    render: Callable[[Mapping[str, Any]], str]  # makes the HTML report from the whole result


def truth_period(times: Times | None, timing: Timing | None) -> dict[str, Any] | None:
    """The `first` and `last` time, and the `days` between them if the times are real ones."""
    if times is None or len(times.values) == 0:
        return None
    unit = unit_in_seconds(times, timing)
    days = float(np.ptp(times.floats())) * unit / DAY if unit else None
    return {"first": times.earliest(), "last": times.latest(), "days": days}


def on_all_cores(
    title: str,
    run: Callable[[_State, Indices], _Result],
    steps: Iterable[tuple[_State, Indices]],
    batch_size: int,
    total: int,
) -> Iterator[_Result]:
    """Call `run(state, batch)` in threads for each batch of each step's rows, and yield in order.

    A state is all that was known at one cut-off. That is large, so only one batch for each core is
    submitted ahead, where `Executor.map` would take all the steps at once.
    """
    running: deque[Future[_Result]] = deque()
    done = 0
    with ThreadPoolExecutor(cpu_cores()) as pool, show_progress(title, lambda: done / total):
        for state, rows in steps:
            for batch in np.array_split(rows, len(rows) // batch_size + 1):
                running.append(pool.submit(run, state, batch))
                done += len(batch)
                if len(running) > cpu_cores():
                    yield running.popleft().result()
        yield from (each.result() for each in running)
