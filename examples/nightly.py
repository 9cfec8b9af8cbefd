"""A routine for cron or Airflow: retrain once a day, then refresh the counts and publish lists.

    python examples/nightly.py FOLDER 2024-06-03 --config shop.toml --max-per category=3
    python examples/nightly.py FOLDER 2024-06-03T09:00 --period 3h --exclude-seen --fallback
    python examples/nightly.py FOLDER --roll-back
    python examples/nightly.py FOLDER --lift

It exits with 0 whenever it published, and FOLDER/status.json says what happened. docs/nightly.md
describes the folder. Any flag of `dien-batch score` may be given.
"""

import argparse
import inspect
import json
import logging
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any, get_origin
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq

import dien_batch

log = logging.getLogger("dien_batch.nightly")

# Each table's flag, and its name in FOLDER, where it is a folder NAME or a file NAME.parquet.
TABLES = {
    "events": "events",
    "samples": "samples",
    "items": "items",
    "users": "users",
    "available": "stock",
    "candidates": "candidates",
}
READ_FLAGS = "columns", "time_zone", "time_unit"
NOT_FOR_NEW_USERS = "active_since", "only_seen", "exclude", "candidates", "bigquery_table"

# What can become of a day's model.
LIVE = "live"
BELOW_BASELINE = "below a baseline"
WORSE = "worse"
NOT_JUDGED = "not judged"
ROLLED_BACK = "rolled back"


def keywords(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The function's parameters, except those that this script sets itself."""
    own = "model", "bundle", "output", "histories", "as_of", "overwrite", "beam_options"
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name not in own}


SCORE_FLAGS = keywords(dien_batch.score)
BACKTEST_FLAGS = SCORE_FLAGS.keys() & keywords(dien_batch.backtest)
REFRESH_FLAGS = SCORE_FLAGS.keys() & keywords(dien_batch.refresh)


@dataclass(frozen=True)
class Models:
    """The models in FOLDER, each named by its day, and the small files that say which is live."""

    folder: Path

    def run(self, day: str) -> Path:
        return self.folder / "runs" / day

    def bundle(self, day: str) -> Path:
        return self.folder / "bundles" / day

    @property
    def live(self) -> str | None:
        return self.held or read(self.folder / "live.txt")

    @property
    def held(self) -> str | None:
        """The model that a rollback holds, until --lift."""
        return read(self.folder / "held.txt")

    def verdict(self, day: str) -> str | None:
        """What became of that day's model, or None if it has not been backtested."""
        return read(self.run(day) / "verdict.txt")

    def record(self, day: str, verdict: str, goes_live: bool) -> None:
        if goes_live:
            if self.live:
                write(self.run(day) / "replaced.txt", self.live)
            write(self.folder / "live.txt", day)
        write(self.run(day) / "verdict.txt", verdict)

    def period(self, day: str) -> float:
        """The --scored-every that the model was trained for, in seconds; 0 if it has none."""
        return dien_batch.info(self.bundle(day))["recipe"]["scored_every"] or 0

    def roll_back(self, named: str) -> None:
        """Hold the named model, or else the previous live one. Repeating it goes no further."""
        live = self.live
        day = named or self.held or (live and read(self.run(live) / "replaced.txt"))
        if not day:
            raise dien_batch.DienError("The live model replaced no other. Name a day to hold.")
        dien_batch.info(self.bundle(day))  # raises an error if that day has no bundle
        write(self.folder / "held.txt", day)
        if live and live != day:
            write(self.run(live) / "verdict.txt", ROLLED_BACK)
        log.info("The model of %s makes the lists until you give --lift.", day)

    def lift(self) -> None:
        """End the rollback. The held model stays live until a new one passes the backtest."""
        if self.held:
            write(self.folder / "live.txt", self.held)
            (self.folder / "held.txt").unlink()


@dataclass
class Routine:
    """One call of the script: its arguments, and its steps."""

    models: Models
    now: datetime
    period: str | None
    config: Path | None
    has_fallback: bool
    flags: dict[str, Any]
    """The flags for `score`, and the paths of the tables in FOLDER."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def run(self) -> dict[str, Any]:
        """Do every step, and return the contents of status.json."""
        status: dict[str, Any] = {"time": self.now.isoformat(), "published": False}
        status["training"] = self.retrain()
        status["model"] = live = self.models.live
        if live:
            refreshed = self.attempt("The counts are as in training", self.refresh, live)
            status["refreshed"] = refreshed == self.models.folder / "refreshed"
            bundle = refreshed or self.models.bundle(live)
            status["output"] = self.attempt("Nothing was published", self.publish, bundle)
            status["published"] = status["output"] is not None
            if self.has_fallback:
                status["fallback"] = self.attempt("There is no fallback", self.fall_back, bundle)
        return status | {"problems": self.problems, "warnings": self.warnings}

    def retrain(self) -> str:
        """Train today's model if it is due, and return what became of it."""
        models, day = self.models, str(self.now.date())
        if models.held:
            return "held"
        if verdict := models.verdict(day):
            return verdict
        if models.live == day:
            return LIVE
        if (models.live or "") > day:  # a rerun of an earlier day must not replace a newer model
            return "skipped"
        if not self.attempt("There is no new model", self.train, day):
            return "failed"
        verdict = self.attempt("The new model was not judged", self.backtest, day) or NOT_JUDGED
        models.record(day, verdict, verdict in (LIVE, BELOW_BASELINE) or not models.live)
        if verdict in (WORSE, BELOW_BASELINE):
            self.note(f"The new model is {verdict}. See backtest.html in {models.run(day)}.")
        return verdict

    def train(self, day: str) -> bool:
        live, run = self.models.live, self.models.run(day)
        dien_batch.train(
            output=run,
            config=self.config,
            scored_every=self.period,
            until=self.midnight(days_ago=1),  # the backtest needs a day that neither model has seen
            init=live and self.models.run(live),
            overwrite=True,
            **self.given("events", "samples", "items", "users", "device", *READ_FLAGS),
        )
        dien_batch.export(run, self.models.bundle(day), overwrite=True, **self.given("items"))
        return True

    def backtest(self, day: str) -> str:
        """Compare the new model with the live one on yesterday, under the job's own rules."""
        live = self.models.live
        if "samples" in self.flags:  # a click model is judged on impressions, not on lists
            flags = self.given("samples", "users", "device", *READ_FLAGS)
        else:
            flags = self.given(*BACKTEST_FLAGS) | {"k": self.flags.get("top_k")}
        result = dien_batch.backtest(
            self.models.bundle(day),
            against=live and self.models.bundle(live),
            histories=self.flags.get("events"),
            as_of=self.midnight(days_ago=1),
            until=self.midnight(),
            scored_every=self.period or (None if self.models.period(day) else "1d"),
            report=self.models.run(day) / "backtest.html",
            **{name: value for name, value in flags.items() if value is not None},
        )
        if not result["trusted"]:
            raise dien_batch.DienError(" ".join(result["warnings"]))
        if "against" in result["worse_than"]:
            return WORSE
        # A model that loses only to a baseline still goes live, since the old one is no better.
        return LIVE if result["passed"] else BELOW_BASELINE

    def refresh(self, live: str) -> Path:
        """Return a copy of the live bundle that has the latest counts and items."""
        bundle, refreshed = self.models.bundle(live), self.models.folder / "refreshed"
        about = dien_batch.info(bundle)
        if about["watermark"] is None:  # this model has no counts to refresh
            return bundle
        flags = self.given(*REFRESH_FLAGS)
        if about["features"]["item"]:
            flags |= self.given("items")
        dien_batch.refresh(
            bundle, refreshed, events=self.histories, as_of=self.now, overwrite=True, **flags
        )
        return refreshed

    def publish(self, bundle: Path, kind: str = "lists", **changes: Any) -> str:
        output = self.models.folder / kind / f"day={self.now.date()}"
        if self.runs_several_times_a_day:
            output /= f"time={self.now:%Hh%M}"
        flags = self.given(*SCORE_FLAGS) | changes
        summary = dien_batch.score(
            bundle, output, histories=self.histories, as_of=self.now, overwrite=True, **flags
        )
        assert summary
        self.warnings += summary["warnings"]
        if summary["counts"]["rows_written"] == 0:
            self.note(f"{output} is empty. Check the job's rules.")
        print(f"Published {summary['counts']['rows_written']:,} rows to {output}.")
        return str(output)

    def fall_back(self, bundle: Path) -> str:
        """Publish one list for the users who are new before the script runs again."""
        name = (
            self.flags.get("columns", {}).get("user_id")
            or dien_batch.info(bundle)["columns"]["user_id"]
        )
        user = self.models.folder / "fallback.parquet"
        pq.write_table(pa.table({name: ["fallback"]}), user)
        changes = dict.fromkeys(NOT_FOR_NEW_USERS) | {"top_k": self.flags.get("top_k", 10)}
        return self.publish(bundle, "fallback", for_users=user, **changes)

    def attempt(self, outcome: str, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run a step. If it refuses its input, note `outcome` as a problem and return None."""
        try:
            return step(*arguments)
        except dien_batch.DienError as error:
            self.note(f"{outcome}. {error}")
            return None

    def note(self, problem: str) -> None:
        log.warning("%s", problem)
        self.problems.append(problem)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.flags[name] for name in names if name in self.flags}

    @property
    def runs_several_times_a_day(self) -> bool:
        if self.period:
            return self.period[-1] in "smh"
        return 0 < self.models.period(str(self.models.live)) < timedelta(1).total_seconds()

    @property
    def histories(self) -> Path:
        """Without events, the impressions are the histories too."""
        return self.flags.get("events") or self.flags["samples"]

    def midnight(self, days_ago: int = 0) -> datetime:
        return datetime.combine(self.now.date() - timedelta(days_ago), time(), self.now.tzinfo)


def read(file: Path) -> str | None:
    return file.read_text().strip() if file.exists() else None


def write(file: Path, text: str) -> None:
    """Replace the file atomically, so that no reader sees half of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f".{file.name}.new")
    new.write_text(text)
    new.replace(file)


def pair(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def period(text: str) -> str:
    if not re.fullmatch(r"[0-9]+[smhdw]", text):
        raise ValueError(text)
    return text


def existing(path: str) -> Path:
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return Path(path)


def zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError as error:
        raise ValueError(name) from error


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("time", nargs="?", type=datetime.fromisoformat, help="Publish as of then.")
    parser.add_argument("--period", type=period, help="How often the script runs, as in 3h.")
    parser.add_argument("--config", type=existing, help="Training's TOML file.")
    parser.add_argument(
        "--fallback", action="store_true", help="Also publish a list for new users."
    )
    parser.add_argument("--time-zone", type=zone, default="UTC", help="Where a day starts.")
    state = parser.add_mutually_exclusive_group()
    state.add_argument(
        "--roll-back", nargs="?", const="", metavar="DAY", help="Hold an earlier model."
    )
    state.add_argument("--lift", action="store_true", help="End a rollback.")
    job = parser.add_argument_group("the job's flags, as `dien-batch score --help` explains them")
    for name, keyword in SCORE_FLAGS.items():
        spelling = "--column" if name == "columns" else "--" + name.replace("_", "-")
        if keyword.annotation is bool:
            job.add_argument(spelling, action="store_const", const=True)
        elif get_origin(keyword.annotation) is Mapping:
            job.add_argument(spelling, dest=name, type=pair, action="append", metavar="KEY=VALUE")
        elif name != "time_zone":
            job.add_argument(spelling)
    return parser


def job_flags(given: argparse.Namespace) -> dict[str, Any]:
    """The folder's tables, and the flags that were given."""
    flags: dict[str, Any] = {}
    for flag, name in TABLES.items():
        found = (given.folder / each for each in (name, f"{name}.parquet"))
        flags[flag] = next((path for path in found if path.exists()), None)
    for name in SCORE_FLAGS:
        if (value := getattr(given, name)) is not None:
            flags[name] = dict(value) if isinstance(value, list) else value
    if not (flags["candidates"] or "top_users" in flags):
        flags.setdefault("top_k", 10)
    return {name: value for name, value in flags.items() if value is not None}


def main(words: list[str]) -> int:
    """Return 1 if it failed to publish, and otherwise 0. Wrong flags exit with 2."""
    parser = make_parser()
    given = parser.parse_args(words)
    models, flags = Models(given.folder), job_flags(given)
    if given.time is None and given.roll_back is None and not given.lift:
        parser.error("give the day or the time to publish for")
    if given.time and not flags.keys() & {"events", "samples"}:
        parser.error(f"{given.folder} has neither events nor samples")
    if given.fallback and flags.keys() & {"available_by", "top_users", "group_by"}:
        parser.error("--fallback is one list, so drop --available-by, --top-users and --group-by")
    try:
        # Check the job's options now, and not after training.
        options = flags.keys() & dien_batch.Options.model_fields
        dien_batch.Options(**{name: flags[name] for name in options})
        if given.roll_back is not None:
            models.roll_back(given.roll_back)
    except (dien_batch.DienError, ValueError) as error:
        parser.error(str(error))
    if given.lift:
        models.lift()
    if given.time is None:
        return 0

    local = ZoneInfo(given.time_zone)
    now = given.time.astimezone(local) if given.time.tzinfo else given.time.replace(tzinfo=local)
    file = given.folder / "status.json"
    # Written first, so that a crash does not leave the previous call's status in place.
    unfinished = {"time": now.isoformat(), "published": False, "problems": ["Unfinished."]}
    write(file, json.dumps(unfinished))
    status = Routine(models, now, given.period, given.config, given.fallback, flags).run()
    write(file, json.dumps(status, indent=2))
    return 0 if status["published"] else 1


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dien_batch").setLevel(logging.INFO)
    sys.exit(main(sys.argv[1:]))
