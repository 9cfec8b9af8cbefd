"""The checks on the data that scoring, refreshing and training are given, and their limits."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dien_batch._config import Settings
from dien_batch._errors import DienError


class Check(NamedTuple):
    """One way in which input data goes wrong."""

    flag: str
    """The option that sets its limit."""
    limit: float
    """The default limit where no baseline is known. It is a share, but for "stale" it is days."""
    problem: str
    """In a message this follows the share. `{}` stands for the measure's `detail`."""
    fix: str


_SPELLING = "Check that both tables are whole, and that they spell ids alike"
_RETRAIN = "Check that ids are spelled as in training, and that the model is recent"
_NULLS = "Check those columns for nulls and for their types"
CHECKS = {
    # Scoring
    "rejected": Check(
        "max_rejected", 0.25, "of the rows were rejected ({})", "Check the candidates table"
    ),
    "cold_users": Check(
        "max_cold_users", 0.5, "of the users have no history", f"{_SPELLING}. Check any cut-off"
    ),
    "respelled_users": Check(
        "max_cold_users",
        0.9,
        "of the users of --for-users have no history, and ids of another form than the histories'",
        "Check that both tables spell ids alike",
    ),
    "unknown_items": Check(
        "max_unknown_items", 0.5, "of the rows have an item that the model does not know", _RETRAIN
    ),
    "padded_users": Check(
        "max_unknown_events",
        0.1,
        "of the histories seem to be padded with {}, which is most of their latest events",
        "Remove the padding or make it null",
    ),
    "unknown_events": Check(
        "max_unknown_events",
        0.5,
        "of the events have an item that the model does not know",
        _RETRAIN,
    ),
    "missed_events": Check(
        "max_unknown_events",
        0.25,
        "of the events since the bundle's counts are of newly popular items",
        "Run `dien-batch refresh` before each job",
    ),
    "missing_users": Check(
        "max_unknown_values", 0.5, "of the users are not in the users table", _SPELLING
    ),
    "no_stock": Check(
        "max_unmatched",
        0.5,
        "of the users have no store that is in the available table",
        "Check that both tables spell the column of --available-by alike",
    ),
    "unmatched_exclusions": Check(
        "max_unmatched",
        0.9,
        "of the {} of the exclude table match nothing",
        "Check that it spells ids as the histories do",
    ),
    "unknown_values": Check(
        "max_unknown_values",
        0.5,
        "of the values of the {} are missing or unknown to the model",
        "Check that the column holds what it held in training",
    ),
    "event_shift": Check(
        "max_event_shift",
        0.25,
        "of the events differ from training's mix of {}",
        "Give histories with every kind of event that training had",
    ),
    "unclicked": Check(
        "max_event_shift",
        0,
        "of the events were not clicked, by column {}, and the model was trained on a log of "
        "clicks",
        "Keep only the clicks, or train on such a log. If the column means something else, "
        "rename it",
    ),
    "extra_events": Check(
        "max_event_shift",
        1 / 3,
        "of the events from training's time were not in training's log, as when impressions are "
        "given for clicks, or views for purchases",
        "Give only the kind of events that training had, or train on this log",
    ),
    "stale": Check(
        "max_stale_days",
        30,
        "lie between the histories' latest event and the cut-off",
        "Check --as-of or the candidates' times, and what writes the histories",
    ),
    "shrinkage": Check(
        "max_shrinkage",
        0.5,
        "of the {} would be lost",
        "Check that the inputs are whole, or choose another --output",
    ),
    # Refreshing
    "new_items": Check(
        "max_unknown_items",
        0.9,
        "of the latest events' items are ones that training never saw, though its catalog was "
        "steady",
        _RETRAIN,
    ),
    # Scoring, refreshing and training
    "skipped_events": Check(
        "max_skipped_events",
        0.5,
        "of the events were skipped for lack of a user, an item or a time",
        _NULLS,
    ),
    # Training
    "skipped_samples": Check(
        "max_rejected",
        0.5,
        "of the samples were skipped for lack of a user, an item, a time or a label",
        _NULLS,
    ),
    "cold_samples": Check(
        "max_cold_users", 0.75, "of the samples are of a user who has no history", _SPELLING
    ),
    "no_earlier_event": Check(
        "max_cold_users",
        0.999,
        "of the samples have no earlier event of their user",
        "Check that the events start before the samples do",
    ),
    "samples_of_other_items": Check(
        "max_unknown_items", 0.75, "of the samples have an item that no event has", _SPELLING
    ),
    "items_without_row": Check(
        "max_unknown_values", 0.75, "of {} are not in the items table", _SPELLING
    ),
    "users_without_row": Check(
        "max_unknown_values", 0.75, "of {} are not in the users table", _SPELLING
    ),
    "leaking_feature": Check(
        "max_leaked_labels",
        0.1,
        "of the positives are given away by {}, which seems to be known only after the answer",
        "Take it out of `context`",
    ),
    "own_clicks": Check(
        "max_leaked_labels",
        0.1,
        "of the positives have their own click in their history, where the model would find it",
        "Check that both tables have one clock and one zone, or give each click the time of its "
        "impression. For local dates stored in UTC, give --time-zone. Under --ignore-time, give "
        "only events from before the samples",
    ),
}


@dataclass(frozen=True)
class Measure:
    """What was found for one of `CHECKS`: `count` of `total` cases are affected."""

    check: str
    count: float
    total: int
    detail: str = ""
    examples: Mapping[str, str] = field(default_factory=dict)
    """For the message: a label, such as "the model's", and some values to show after it."""
    usual: float | None = None
    """The baseline: this value in training's latest period, or else in the replaced result."""
    limit: float | None = None
    """Replaces the check's own `limit`."""

    @property
    def value(self) -> float:
        return self.count / self.total if self.total else 0

    @property
    def fix(self) -> str:
        return CHECKS[self.check].fix

    def default_limit(self) -> float:
        """The limit where no flag gives one.

        With a baseline, it lies a quarter of the way from there to 100%: if 20% is usual, the limit
        is 40%. A share of few cases may be high by chance, so two standard errors are added, unless
        all cases are affected. For "stale", the limit is at least twice training's longest pause.
        """
        limit = CHECKS[self.check].limit if self.limit is None else self.limit
        if self.check == "stale":
            return max(limit, 2 * (self.usual or 0))
        if self.usual is not None:
            limit = self.usual + (1 - self.usual) / 4
        error = math.sqrt(limit * (1 - limit) / self.total) if 0 < self.value < 1 else 0
        return limit + 2 * error

    def given_limit(self, limits: Settings) -> float | None:
        return getattr(limits, CHECKS[self.check].flag)

    def fails(self, limits: Settings) -> bool:
        """A limit that a flag gives is exact, with no allowance for chance."""
        limit = self.given_limit(limits)
        return self.value > (self.default_limit() if limit is None else limit)

    def describe(self) -> str:
        problem = CHECKS[self.check].problem.format(self.detail)
        if self.check == "stale":
            return f"{round(self.value, 1):,g} days {problem}"
        usual = "" if self.usual is None else f", where {self.usual:.0%} is usual"
        return f"{100 * self.value:.4g}% {problem}{usual}"


def check_inputs(
    measures: Iterable[Measure], limits: Settings, outcome: str = "Cannot train"
) -> None:
    """Raise if any measure is over its limit. The message starts with `outcome`.

    It names the worst failure under each flag, and the value of that flag which accepts it.
    """
    by_flag: dict[str, list[Measure]] = {}
    for measure in measures:
        if measure.fails(limits):
            by_flag.setdefault(CHECKS[measure.check].flag, []).append(measure)
    problems = []
    for flag, failed in by_flag.items():
        worst = max(failed, key=lambda measure: measure.value)
        examples = "; ".join(f"{label}: {ids}" for label, ids in worst.examples.items() if ids)
        accepted = math.ceil(1000 * worst.value) / 1000
        problems.append(
            f"{worst.describe()}{f' ({examples})' if examples else ''}. {worst.fix}, "
            f"or accept it with --{flag.replace('_', '-')} {accepted:.10g}."
        )
    if problems:
        raise DienError(f"{outcome}: {' Also, '.join(problems)}")
