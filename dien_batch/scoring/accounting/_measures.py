"""Judging a scoring run: from its counts to measures, and from those to a refusal or a warning."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.options import Limits, Options
from dien_batch.replay import log_end
from dien_batch.scoring.accounting._checks import Measure, check_inputs
from dien_batch.scoring.accounting._comparison import compare_log
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.scoring.accounting._named_users import respelled_users
from dien_batch.tables import HISTORY, EventColumns, Histories, Table

_ENOUGH_CASES = 20  # with fewer users or rows, even a share of 100% may be a coincidence
_log = logging.getLogger(__name__)


def check_counts(
    counts: Counts,
    options: Options,
    limits: Limits,
    in_training: Mapping[str, float],
    replaced: Mapping[str, Any] | None,
) -> None:
    """Refuse to publish a job's result if it lost rows, or if it fails a check.

    Args:
        in_training: the baselines. Where one is missing, the replaced result's rate stands in.
        replaced: the summary of the result that this one would replace, if there is one.
    """
    _check_rows(counts)
    usual = {**(replaced or {}).get("rates", {}), **in_training}
    measures = [*_measures(counts, usual), *(_shrinkage(counts, replaced) if replaced else ())]
    check_inputs(measures, limits, "Nothing was published")
    _check_activity("Nothing was published", counts, options)
    has_own_users = {"candidates", "for_users"} & set(counts.rules)
    if options.as_of and counts.history_rows and not (counts.users or has_own_users):
        raise DienError("Nothing was published: no event is before --as-of. Give a later time.")


def check_call(counts: Counts, options: Options, in_training: Mapping[str, float]) -> None:
    """For `Scorer` and `ScoreCandidates`, whose input may be any slice, such as today's new users.

    At a default limit they only warn. They refuse a share that is two thirds of the way from there
    to 100%, or three times as many stale days, if there are enough cases to rule out chance.
    """
    # How many cases bear on a check, where that is not its measure's total.
    cases = dict.fromkeys(["unknown_events", "stale"], counts.users_with_events)
    cases["unmatched_exclusions"] = counts.users
    # Users without history point to wrong ids only if some histories are left without a user too.
    cases["cold_users"] = min(counts.users, counts.users_without_rows)
    # A few users may well have no history, or nothing to exclude, so that gets no warning.
    harmless_for_few = ("cold_users", ""), ("unmatched_exclusions", "users")
    strict = []
    for measure in _measures(counts, in_training):
        if not (measure.count and measure.fails(options)):
            continue
        limit = measure.default_limit()
        is_far = measure.value > (3 * limit if measure.check == "stale" else (limit + 2) / 3)
        if (
            measure.given_limit(options) is not None
            or measure.check in ("unclicked", "extra_events")  # no slice of the right log has these
            or (is_far and cases.get(measure.check, measure.total) >= _ENOUGH_CASES)
        ):
            strict.append(measure)
        elif (
            counts.users >= _ENOUGH_CASES or (measure.check, measure.detail) not in harmless_for_few
        ):
            _log.warning("%s", _warning(measure))
    check_inputs(strict, options, "The scores would be wrong")
    if counts.users_with_events >= _ENOUGH_CASES:
        _check_activity("Nothing was scored", counts, options)


def warnings_about(counts: Counts, in_training: Mapping[str, float]) -> list[str]:
    """A summary's warnings. They include each check that passed only because a flag allowed it."""
    warnings = [] if counts.rows_read else ["There was no row to score. Check the input tables."]
    if counts.named_without_id:
        warnings.append(f"{counts.named_without_id:,} rows of --for-users have no usable user id.")
    for measure in respelled_users(counts, _ENOUGH_CASES):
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
    """For a log that training or a backtest has read. Nulls that pad a list do not count."""
    skipped = histories.skipped
    if skipped and layout.in_lists:
        lists = (batch[layout.item] for batch in source.select([layout.item]).batches())
        skipped = max(skipped - sum(pc.list_flatten(each).null_count for each in lists), 0)
    if skipped:
        _log.warning(f"Skipped {skipped:,} events without a usable user, item or time.")
    return Measure("skipped_events", skipped, skipped + len(histories.events), source.role)


def unknown_values(counts: Counts, usual: Mapping[str, float]) -> Iterator[Measure]:
    """One measure for each feature, and one for the items of the events."""
    for key, total in counts.values.items():
        group, _, name = key.partition(".")
        check = "unknown_events" if key == HISTORY else "unknown_values"
        detail, examples = f"{group} feature {name!r}", counts.examples.get(key, {})
        yield Measure(check, counts.unknown_values[key], total, detail, examples, usual.get(key))


def _measures(counts: Counts, baselines: Mapping[str, float]) -> Iterator[Measure]:
    """Every check on a scoring run but the one that compares it with the replaced result."""
    usual = _adjusted(baselines, counts)

    def measure(check: str, count: int, total: int, detail: str = "", key: str = "") -> Measure:
        examples = counts.examples.get(key or check, {})
        return Measure(check, count, total, detail, examples, usual.get(key or check))

    reasons = ", ".join(counts.rejected_by_reason)
    yield measure("rejected", counts.rows_rejected, counts.rows_read, reasons)
    skipped = max(counts.skipped_events - counts.null_list_entries, 0)
    yield measure("skipped_events", skipped, skipped + counts.events)
    established_users = counts.users
    if "for_users" in counts.rules:  # new users are expected, and may have no profile yet
        established_users -= counts.cold_users
        yield Measure("cold_users", counts.cold_users, counts.users, limit=1)
        yield from respelled_users(counts, _ENOUGH_CASES)
    else:
        yield measure("cold_users", counts.cold_users, counts.users)
    yield measure("unknown_items", counts.unknown_item_rows, counts.rows_accepted)
    for filler, users in counts.padded_users.most_common(1):
        yield measure("padded_users", users, counts.users_with_events, repr(filler))
    yield measure("missed_events", counts.missed_events, counts.uncounted_events)
    yield measure("missing_users", counts.users_without_profile, established_users)
    yield measure("no_stock", counts.users_without_stock, established_users)
    for side, total in counts.exclude_totals.items():
        if side == "users":  # a table with more users than the job counts as one of the job's size
            total = min(total, max(counts.users, counts.users_with_events))
        unmatched = max(total - counts.exclude_matches[side], 0)
        yield measure("unmatched_exclusions", unmatched, total, side, f"exclude {side}")
    yield from unknown_values(counts, usual)
    yield from compare_log(counts, usual)
    # A job without a cut-off is for a time no earlier than its bundle's counts.
    if counts.latest_events and (cutoff := counts.earliest_cutoff or counts.watermark):
        yield _staleness(counts, cutoff, usual.get("longest_pause"))


def _adjusted(baselines: Mapping[str, float], counts: Counts) -> dict[str, float]:
    """Raise the baselines that this model or these options are bound to exceed."""
    usual = dict(baselines)
    if counts.has_counters:
        # Such a model scores new items by their counters, so it stays calibrated while they pile
        # up. A baseline is of one period, a tenth of training's log. Allow for 8 such periods.
        for key in usual.keys() & {"unknown_items", HISTORY}:
            usual[key] = 1 - (1 - usual[key]) ** 8
    if "reject_unknown_items" in counts.rules and "unknown_items" in usual:
        usual["rejected"] = min(usual.get("rejected", 0) + usual["unknown_items"], 1)
    return usual


def _staleness(counts: Counts, cutoff: float, longest_pause: float | None) -> Measure:
    """The days from the histories' latest event to the cut-off. A few stray times do not count."""
    silence = max(2 * (longest_pause or 0), 1)
    end = log_end(np.array(counts.latest_events), silence, counts.events)
    days = {
        "latest event": end,
        "cut-off" if counts.earliest_cutoff else "the bundle's counts": cutoff,
    }
    dates = {label: str(np.datetime64(int(day), "D")) for label, day in days.items()}
    # A few users may all have been away for any length of time.
    pause = longest_pause if counts.users_with_events >= _ENOUGH_CASES else np.inf
    return Measure("stale", cutoff - end, 1, examples=dates, usual=pause)


def _shrinkage(counts: Counts, replaced: Mapping[str, Any]) -> Iterator[Measure]:
    """Other rules may rightly give fewer rows, so rows are compared only under the same rules."""
    compared = {"users": counts.users}
    if counts.rules == replaced.get("rules") or not counts.rows_written:
        compared["rows_written"] = counts.rows_written
    for key, now in compared.items():
        if before := replaced["counts"].get(key):
            examples = {"now": f"{now:,}", "before": f"{before:,}"}
            detail = f"{key.removesuffix('_written')} of the result that it replaces"
            yield Measure("shrinkage", before - now, before, detail, examples)


def _check_rows(counts: Counts) -> None:
    """No flag accepts these two failures, nor that of `_check_activity`."""
    accounted = counts.rows_rejected + counts.dropped.total() + counts.rows_written
    if accounted != counts.rows_read:
        raise DienError(
            f"{counts.rows_read:,} rows were read but {accounted:,} are accounted for, so "
            "nothing was published. This is a fault in dien-batch; please report it."
        )
    if 0 < counts.dropped["unavailable"] == counts.rows_accepted:
        sides = "; ".join(f"{side}: {ids}" for side, ids in counts.examples["unavailable"].items())
        raise DienError(
            f"Nothing was published: no candidate is in the available table ({sides}). Check that "
            "it is today's, and that it spells item ids as the candidates do."
        )


def _check_activity(outcome: str, counts: Counts, options: Options) -> None:
    """Refuse if --active-since dropped all given rows that reached it, or left nobody a list."""
    reached = counts.rows_accepted - counts.dropped["unavailable"] - counts.dropped["other_users"]
    dropped_all = 0 < counts.dropped["inactive"] == reached
    has_no_lists = not (counts.users or "candidates" in counts.rules)
    if options.active_since and counts.events and (dropped_all or has_no_lists):
        raise DienError(f"{outcome}: nobody was active since --active-since. Give an earlier time.")


def _warning(measure: Measure) -> str:
    return f"Scores may be wrong: {measure.describe()}. {measure.fix}."
