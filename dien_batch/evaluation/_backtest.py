"""`backtest`: evaluating a model on what happened after its training, and the verdict."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.evaluation._setup import Setup
from dien_batch.evaluation.clicks._backtest import backtest_clicks
from dien_batch.evaluation.lists._backtest import backtest_lists
from dien_batch.options import (
    BACKTEST_FLAGS,
    BacktestOptions,
    Devices,
    ListOptions,
    Options,
    flags_of,
    read_flags,
    with_keywords,
)
from dien_batch.output import OutputFile
from dien_batch.scoring import Bundle, Hardware
from dien_batch.tables import Table, open_optional

_LIST_RULES = [name for name in ListOptions.model_fields if name != "context"]
_LIST_FLAGS = "truth", "available", "exclude", "lists", *_LIST_RULES
_CLICK_FLAGS = "group_by", "by", "ignore_time", "negative_rate"
_TABLES = "histories", "samples", "truth", "users", "items", "available", "exclude", "lists"
_REPORT_TITLE = b"<title>DIEN backtest"
_log = logging.getLogger(__name__)


@with_keywords(*BACKTEST_FLAGS)
def backtest(model: PathLike, **given: Any) -> dict[str, Any]:
    """Compare a bundle with simple baselines. Each argument is the flag of `dien-batch backtest`
    that has its name.

    Returns:
        What `--json` prints. "trusted" is false if the figures cannot be believed, and "warnings"
        then has the reasons. "passed" is true if they can, unless the model is clearly worse than
        another method, which "worse_than" then names.
    """
    flags = read_flags(BacktestOptions, given)
    _refuse_unused(given, has_samples=flags.samples is not None)
    if flags.scored_every is not None and flags.truth is not None:
        raise DienError(
            "--truth judges one list for each user. Drop --scored-every, or give --as-of."
        )
    tables = {role: open_optional(getattr(flags, role), role) for role in _TABLES}
    flags = flags.model_copy(update=tables)
    report = None if flags.report is None else _report_file(flags.report, tables.values())
    paths = {"model": model, "against": flags.against}
    bundles = {name: Bundle.load(Location.parse(x)) for name, x in paths.items() if x is not None}

    job = {name: value for name, value in given.items() if name not in _CLICK_FLAGS}
    # Both models read the same tables, so both get the first one's names for the columns.
    columns = bundles["model"].encoders.spec.columns.updated(given["columns"] or {}, "--column")
    job["columns"] = columns.model_dump(exclude_none=True)
    # With --top-users, a -k that was given is refused as the job refuses --top-k.
    job["top_k"] = None if given["top_users"] and flags.k == BacktestOptions().k else flags.k
    options, hardware = read_flags(Options, job), Hardware(**dict(read_flags(Devices, given)))
    setup = Setup(bundles, options, hardware, flags)
    found = (backtest_lists if flags.samples is None else backtest_clicks)(setup, flags)

    leaks = [f"The answers have been seen, so the figures are too good. {x}" for x in found.leaks]
    warnings = leaks + found.problems
    result = {
        "passed": not warnings and not found.worse_than,
        "worse_than": found.worse_than,
        "trusted": not warnings,
        "seen_answers": bool(leaks),
        "warnings": warnings,
        "as_of": options.as_of,
        "until": setup.until_text,
        **found.figures,
    }
    if report:
        report.write_bytes(found.render(result).encode())
    for warning in warnings:
        _log.warning("WARNING: %s", warning)
    return result


def _refuse_unused(given: Mapping[str, Any], has_samples: bool) -> None:
    """Refuse the flags of the other kind of backtest, which would silently have no effect."""
    declared = flags_of(*BACKTEST_FLAGS)
    for name in _LIST_FLAGS if has_samples else _CLICK_FLAGS:
        value, default = given[name], declared[name].default
        if value is not None and (default is None or value != default):
            fix = "lists. Drop it, or --samples" if has_samples else "clicks. Give --samples"
            raise DienError(f"{declared[name].spellings[0]} is for a backtest of {fix}.")


def _report_file(where: PathLike, inputs: Iterable[Table | None]) -> OutputFile:
    """A report overwrites without asking, so it may only overwrite an earlier report."""
    file = Location.parse(where)
    if not file.name.lower().endswith((".html", ".htm")):
        raise DienError(f"{file} cannot be the report. Give --report a file that ends in .html.")
    report = OutputFile(file, overwrite=True, flag="--report")
    report.check(inputs)
    if file.exists() and (earlier := file.read_bytes()) and _REPORT_TITLE not in earlier:
        raise DienError(f"{file} exists, and is no backtest's report. Choose another --report.")
    return report
