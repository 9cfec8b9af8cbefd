"""Judging a scoring run: from its counts to the measures of the table of checks."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.options import Limits, Options
from dien_batch.replay import log_end
from dien_batch.scoring.accounting._checks import Measure, fails, given_limit, refuse_any
from dien_batch.scoring.accounting._comparison import compare_log
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.accounting._named_users import respelled_users
from dien_batch.tables import HISTORY, EventColumns, Histories, Table

_ENOUGH_CASES = 20
_OF_ANOTHER_LOG = "unclicked", "extra_events"  # no slice of the right log fails these
_PERIODS_AHEAD = 8  # of the length of training's latest period
_log = logging.getLogger(__name__)


def check_counts(
    counts: Counts,
    options: Options,
    limits: Limits,
    in_training: Mapping[str, float],
    replaced: Mapping[str, Any] | None,
) -> None:
    """Refuse to publish a result that lost rows, or that fails a check.

    Args:
        replaced: the summary of the result that this one would replace, if there is one.
    """
    _check_rows(counts)
    usual = {**(replaced or {}).get("rates", {}), **in_training}
    measures = [*_measures(counts, usual), *(_losses(counts, replaced) if replaced else ())]
    refuse_any("Nothing was published", (each for each in measures if fails(each, limits)))
    _check_activity("Nothing was published", counts, options)
    has_own_users = {"candidates", "for_users"} & set(counts.rules)
    if options.as_of and counts.history_rows and not (counts.users or has_own_users):
        raise DienError("Nothing was published: no event is before --as-of. Give a later time.")


def check_call(counts: Counts, options: Options, in_training: Mapping[str, float]) -> None:
    """For `Scorer` and `ScoreCandidates`, whose input may be any slice, such as today's new users.

    They warn where the job would stop. They stop two thirds of the way from there to all, if there
    are enough cases to rule out a coincidence.
    """
    failed, has_few_users = [], counts.users < _ENOUGH_CASES
    # Users without history point to wrong ids only if histories are left over on the other side.
    cases = dict.fromkeys(["unknown_events", "stale"], counts.users_with_events)
    cases["cold_users"] = min(counts.users, counts.users_without_rows)
    cases["unmatched_exclusions"] = counts.users
    for measure in _measures(counts, in_training):
        limit = measure.default_limit()
        far = 3 * limit if measure.check == "stale" else (limit + 2) / 3
        if given_limit(measure, options) is not None or measure.check in _OF_ANOTHER_LOG:
            failed += [measure] if fails(measure, options) else []
        elif measure.value > far and cases.get(measure.check, measure.total) >= _ENOUGH_CASES:
            failed.append(measure)
        elif measure.value > limit and not (has_few_users and _is_chance_for_few(measure)):
            _log.warning("%s", _warning(measure))
    refuse_any("The scores would be wrong", failed)
    if counts.users_with_events >= _ENOUGH_CASES:
        _check_activity("Nothing was scored", counts, options)


def warnings_about(counts: Counts, in_training: Mapping[str, float]) -> list[str]:
    """For no rows, for most rows going without counters, and for what only a flag let pass."""
    warnings = [] if counts.rows_read else ["There was no row to score. Check the input tables."]
    if counts.named_without_id:
        warnings.append(f"{counts.named_without_id:,} rows of --for-users have no usable user id.")
    for measure in respelled_users(counts):
        if 0.5 < measure.value <= measure.default_limit():
            warnings.append(
                f"{measure.value:.0%} of the users of --for-users have no history, and ids of "
                "another form than the histories'. Check that both tables spell ids alike."
            )
    if counts.rows_without_counters > counts.rows_read / 2:
        warnings.append(
            "Most rows are from before the bundle's latest count, and were scored without its "
            "counters. For better scores, use a bundle that was refreshed up to their cut-off."
        )
    measures = _measures(counts, in_training)
    return warnings + [_warning(each) for each in measures if each.value > each.default_limit()]


def skipped_events(histories: Histories, source: Table, layout: EventColumns) -> Measure:
    """Of a log that training or a backtest has read. Nulls that pad lists are no events."""
    skipped = histories.skipped
    if skipped and layout.in_lists:
        lists = (batch[layout.item] for batch in source.select([layout.item]).batches())
        skipped = max(skipped - sum(pc.list_flatten(each).null_count for each in lists), 0)
    if skipped:
        _log.warning(f"Skipped {skipped:,} events without a usable user, item or time.")
    return Measure("skipped_events", skipped, skipped + len(histories.events), source.role)


def unknown_values(counts: Counts, usual: Mapping[str, float]) -> Iterator[Measure]:
    """Of each feature, and of the events' items."""
    for key, total in counts.values.items():
        group, _, name = key.partition(".")
        check = "unknown_events" if key == HISTORY else "unknown_values"
        detail, examples = f"{group} feature {name!r}", counts.examples.get(key, {})
        yield Measure(check, counts.unknown_values[key], total, detail, examples, usual.get(key))


def _measures(counts: Counts, usual: Mapping[str, float]) -> Iterator[Measure]:
    def measure(check: str, count: float, total: int, detail: str = "", key: str = "") -> Measure:
        examples = counts.examples.get(key or check, {})
        return Measure(check, count, total, detail, examples, usual.get(key or check))

    usual = dict(usual)
    for key in usual.keys() & {"unknown_items", HISTORY} if counts.has_counters else ():
        # Such a model stays calibrated while new items pile up, so allow for longer turnover.
        usual[key] = 1 - (1 - usual[key]) ** _PERIODS_AHEAD
    if "reject_unknown_items" in counts.rules and "unknown_items" in usual:
        usual["rejected"] = min(usual.get("rejected", 0) + usual["unknown_items"], 1)

    reasons = ", ".join(counts.rejected_by_reason)
    yield measure("rejected", counts.rows_rejected, counts.rows_read, reasons)
    skipped = max(counts.skipped_events - counts.null_list_entries, 0)
    yield measure("skipped_events", skipped, skipped + counts.events)
    judged = counts.users
    if "for_users" in counts.rules:  # new users are expected, and may have no profile yet
        judged -= counts.cold_users
        yield Measure("cold_users", counts.cold_users, counts.users, limit=1)
        yield from respelled_users(counts)
    else:
        yield measure("cold_users", counts.cold_users, counts.users)
    usable = counts.rows_read - counts.rows_rejected
    yield measure("unknown_items", counts.unknown_item_rows, usable)
    for filler, users in counts.padded_users.most_common(1):
        yield measure("padded_users", users, counts.users_with_events, repr(filler))
    yield measure("missed_events", counts.missed_events, counts.uncounted_events)
    yield measure("missing_users", counts.users_without_profile, judged)
    yield measure("no_stock", counts.users_without_stock, judged)
    for side, total in counts.exclude_totals.items():
        found = counts.exclude_matches[side]
        if side == "users":  # the table may be of far more users than the job
            total = min(total, max(counts.users, counts.users_with_events))
        yield measure("unmatched_exclusions", max(total - found, 0), total, side, f"exclude {side}")
    yield from unknown_values(counts, usual)
    yield from compare_log(counts, usual)
    # A job without a cut-off is for a time no earlier than its bundle's counts.
    if counts.latest_events and (cutoff := counts.earliest_cutoff or counts.watermark):
        silence = max(2 * usual.get("longest_pause", 0), 1)
        end = log_end(np.array(counts.latest_events), silence, counts.events)
        days, name = cutoff - end, "cut-off" if counts.earliest_cutoff else "the bundle's counts"
        dates = {
            "latest event": str(np.datetime64(int(end), "D")),
            name: str(np.datetime64(int(cutoff), "D")),
        }
        # A few users may all have been away for any time.
        pause = usual.get("longest_pause") if counts.users_with_events >= _ENOUGH_CASES else np.inf
        yield Measure("stale", days, 1, examples=dates, usual=pause)


def _losses(counts: Counts, replaced: Mapping[str, Any]) -> Iterator[Measure]:
    """Other rules rightly give fewer rows, so rows are compared only under the same rules."""
    compared = {"users": counts.users}
    if counts.rules == replaced.get("rules") or not counts.rows_written:
        compared["rows_written"] = counts.rows_written
    for key, now in compared.items():
        if before := replaced["counts"].get(key):
            sides = {"now": f"{now:,}", "before": f"{before:,}"}
            detail = f"{key.removesuffix('_written')} of the result that it replaces"
            yield Measure("shrinkage", before - now, before, detail, sides)


def _check_rows(counts: Counts) -> None:
    accounted = counts.rows_rejected + counts.dropped.total() + counts.rows_written
    if accounted != counts.rows_read:
        raise DienError(
            f"{counts.rows_read:,} rows were read but {accounted:,} are accounted for, so "
            "nothing was published. This is a fault in dien-batch; please report it."
        )
    if 0 < counts.dropped["unavailable"] == counts.rows_read - counts.rows_rejected:
        sides = "; ".join(f"{side}: {ids}" for side, ids in counts.examples["unavailable"].items())
        raise DienError(
            f"Nothing was published: no candidate is in the available table ({sides}). Check that "
            "it is today's, and that it spells item ids as the candidates do."
        )


def _is_chance_for_few(measure: Measure) -> bool:
    """A few users may well have no history, or nothing to exclude."""
    return (measure.check, measure.detail) in [
        ("cold_users", ""),
        ("unmatched_exclusions", "users"),
    ]


def _check_activity(outcome: str, counts: Counts, options: Options) -> None:
    reached = counts.rows_read - counts.rows_rejected
    reached -= counts.dropped["unavailable"] + counts.dropped["other_users"]
    is_nobody = 0 < counts.dropped["inactive"] == reached or not (
        counts.users or "candidates" in counts.rules
    )
    if options.active_since and counts.events and is_nobody:
        raise DienError(f"{outcome}: nobody was active since --active-since. Give an earlier time.")


def _warning(measure: Measure) -> str:
    return f"Scores may be wrong: {measure.describe()}. {measure.fix}."
