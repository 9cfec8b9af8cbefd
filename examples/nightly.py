"""One night: retrain, export, pass the gate, and publish the lists of DAY.

    python examples/nightly.py FOLDER 2024-06-03 --config shop.toml --max-per category=3

FOLDER holds `events`, `items.parquet`, `stock.parquet` and maybe `users.parquet`. The script adds
`runs/DAY`, `bundles/DAY` and `lists/day=DAY`, and keeps the day of the live model in `live.txt`.
"""

import argparse
import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from enum import IntEnum
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import dien_batch

log = logging.getLogger("dien_batch.nightly")


class Outcome(IntEnum):
    """The exit status; 2 is for wrong flags. From 3 to 5, the earlier model has made the lists."""

    RENEWED = 0
    NOT_PUBLISHED = 1
    WORSE = 3
    NOT_JUDGED = 4
    NOT_TRAINED = 5
    NOT_REFRESHED = 6
    BELOW_BASELINE = 7


@dataclass(frozen=True)
class Night:
    """The script's arguments, and its steps."""

    folder: Path
    day: date
    config: Path | None = None
    top_k: int = 10
    max_per: Mapping[str, int] = field(default_factory=dict)
    time_zone: str = "UTC"
    time_unit: str | None = None

    def run(self) -> Outcome:
        # If tonight's model is live, an earlier attempt was stopped after the gate.
        outcome = Outcome.RENEWED if self.live() == str(self.day) else self.renew()
        live = self.live()
        if live is None:
            return Outcome.NOT_PUBLISHED
        bundle = self.folder / "bundles" / live
        try:
            bundle = self.refreshed(bundle)
        except dien_batch.DienError as error:
            log.error("Scoring with the counts of training. %s", error)
            outcome = outcome or Outcome.NOT_REFRESHED
        try:
            self.publish(bundle, live)
        except dien_batch.DienError as error:
            log.error("No lists were published. %s", error)
            return Outcome.NOT_PUBLISHED
        return outcome

    def live(self) -> str | None:
        pointer = self.folder / "live.txt"
        return pointer.read_text().strip() if pointer.exists() else None

    def renew(self) -> Outcome:
        """Train tonight's model. It goes live if it is no worse than the live one, or the first."""
        live = self.live()
        try:
            self.train(live)
        except dien_batch.DienError as error:
            log.error("There is no new model. %s", error)
            return Outcome.NOT_TRAINED
        outcome = self.gate(live)
        if live and outcome in (Outcome.WORSE, Outcome.NOT_JUDGED):
            return outcome
        pointer = self.folder / "live.new"
        pointer.write_text(str(self.day))
        pointer.replace(self.folder / "live.txt")
        return outcome if outcome == Outcome.BELOW_BASELINE else Outcome.RENEWED

    def train(self, live: str | None) -> None:
        run, items = self.folder / "runs" / str(self.day), self.folder / "items.parquet"
        dien_batch.train(
            self.folder / "events",
            run,
            items=items,
            config=self.config,
            until=self.midnight(days_ago=1),  # the gate needs a day that neither model has seen
            init=live and self.folder / "runs" / live,
            overwrite=True,
            **self.reading(),
        )
        dien_batch.export(run, self.folder / "bundles" / str(self.day), items=items, overwrite=True)

    def gate(self, live: str | None) -> Outcome:
        try:
            result = dien_batch.backtest(
                self.folder / "bundles" / str(self.day),
                against=live and self.folder / "bundles" / live,
                as_of=self.midnight(days_ago=1),
                until=self.midnight(),
                scored_every="1d",
                k=self.top_k,
                report=self.folder / "runs" / str(self.day) / "backtest.html",
                **self.listing(),
            )
        except dien_batch.DienError as error:  # as after a day without events
            log.warning("Tonight's model could not be judged. %s", error)
            return Outcome.NOT_JUDGED
        if not result["trusted"]:
            return Outcome.NOT_JUDGED
        if "against" in result["worse_than"]:
            log.warning("Tonight's model is worse than the live one. See backtest.html in its run.")
            return Outcome.WORSE
        if not result["passed"]:  # keeping the live model would not help, since it is no better
            log.warning("Tonight's model is worse than a baseline. See backtest.html in its run.")
            return Outcome.BELOW_BASELINE
        return Outcome.RENEWED

    def publish(self, bundle: Path, live: str) -> None:
        summary = dien_batch.score(
            bundle,
            self.folder / "lists" / f"day={self.day}",
            as_of=self.midnight(),
            top_k=self.top_k,
            overwrite=True,
            **self.listing(),
        )
        assert summary
        print(f"{summary['counts']['users']:,} lists for {self.day}, by the model of {live}.")

    def refreshed(self, bundle: Path) -> Path:
        """The model with tonight's counts and items, however long ago it was trained."""
        manifest = json.loads((bundle / "manifest.json").read_text())
        if not (manifest.get("timing") and manifest.get("signals")):  # it counts nothing by time
            return bundle
        dien_batch.refresh(
            bundle,
            self.folder / "refreshed",
            events=self.folder / "events",
            items=self.folder / "items.parquet" if manifest.get("item_fields") else None,
            as_of=self.midnight(),
            time_zone=self.time_zone,
            time_unit=self.time_unit,
            overwrite=True,
        )
        return self.folder / "refreshed"

    def midnight(self, days_ago: int = 0) -> datetime:
        return datetime.combine(self.day - timedelta(days_ago), time(), ZoneInfo(self.time_zone))

    def reading(self) -> dict[str, Any]:
        """What every step must be told of the tables."""
        users = self.folder / "users.parquet"
        clock = {"time_zone": self.time_zone, "time_unit": self.time_unit}
        return {"users": users if users.exists() else None, **clock}

    def listing(self) -> dict[str, Any]:
        """What the gate and the job share, so that it judges the lists that would be published."""
        tables = {"histories": self.folder / "events", "available": self.folder / "stock.parquet"}
        return {**tables, "max_per": self.max_per, **self.reading()}


def cap(text: str) -> tuple[str, int]:
    column, _, limit = text.rpartition("=")
    return column, int(limit)


def zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError as error:
        raise ValueError(name) from error


def main(words: list[str]) -> Outcome:
    parser = argparse.ArgumentParser(description="Retrain, pass the gate, and publish the lists.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("day", type=date.fromisoformat)
    parser.add_argument("--config", type=Path, help="Training's TOML file.")
    parser.add_argument("--top-k", type=int, default=10)
    parser.add_argument("--max-per", type=cap, action="append", default=[], metavar="COLUMN=N")
    parser.add_argument("--time-zone", type=zone, default="UTC", help="Where a day starts.")
    parser.add_argument("--time-unit", choices=["s", "ms", "us", "ns"], help="Of plain numbers.")
    flags = parser.parse_args(words)
    flags.max_per = dict(flags.max_per)
    return Night(**vars(flags)).run()


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dien_batch").setLevel(logging.INFO)
    sys.exit(main(sys.argv[1:]))
