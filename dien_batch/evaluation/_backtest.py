"""`backtest`: judging a model on what happened after its training, and the verdict."""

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
from dien_batch.tables import Table, open_given, time_as_text

_OF_LISTS = (
    "truth",
    "available",
    "exclude",
    "lists",
    *(name for name in ListOptions.model_fields if name != "context"),
)
_TABLES = "histories", "samples", "truth", "users", "items", "available", "exclude", "lists"
_TITLE = b"<title>DIEN backtest"
_OF_CLICKS = "group_by", "by", "ignore_time", "negative_rate"
_log = logging.getLogger(__name__)


@with_keywords(*BACKTEST_FLAGS)
def backtest(model: PathLike, **flags: Any) -> dict[str, Any]:
    """Judge a bundle beside simple baselines. Each argument is the flag of `dien-batch backtest`
    that has its name.

    Returns:
        What `--json` prints. "trusted" is false if the figures cannot be believed, and "warnings"
        then has the reasons. "passed" is true if they can, unless the model is clearly worse than
        another method, which "worse_than" then names.
    """
    own = read_flags(BacktestOptions, flags)
    _refuse_unused(flags, has_samples=own.samples is not None)
    if own.scored_every is not None and own.truth is not None:
        raise DienError(
            "--truth judges one list for each user. Drop --scored-every, or give --as-of."
        )
    tables = {role: open_given(getattr(own, role), role) for role in _TABLES}
    own = own.model_copy(update=tables)
    page = None if own.report is None else _report_file(own.report, tables.values())
    given = {"model": model, "against": own.against}
    bundles = {name: Bundle.load(Location.parse(x)) for name, x in given.items() if x is not None}
    # Both models read the same tables, so both get the first one's names for the columns.
    columns = bundles["model"].encoders.spec.columns.updated(flags["columns"] or {}, "--column")
    shared = {name: value for name, value in flags.items() if name not in _OF_CLICKS}
    shared["columns"] = columns.model_dump(exclude_none=True)
    # With --top-users, a -k that was given is refused as the job refuses --top-k.
    shared["top_k"] = None if flags["top_users"] and own.k == BacktestOptions().k else own.k
    setup = Setup(
        bundles,
        read_flags(Options, shared),
        Hardware(**dict(read_flags(Devices, flags))),
        tables["users"],
        None if own.until is None else str(time_as_text(own.until)),
        own.scored_every,
    )
    found = (backtest_lists if own.samples is None else backtest_clicks)(setup, own)

    leaks = [f"The answers have been seen, so the figures are too good. {x}" for x in found.leaks]
    reasons = leaks + found.doubts
    result = {
        "passed": not reasons and not found.worse_than,
        "worse_than": found.worse_than,
        "trusted": not reasons,
        "seen_answers": bool(leaks),
        "warnings": reasons,
        "as_of": setup.options.as_of,
        "until": setup.until_text,
        **found.figures,
    }
    if page:
        page.write_bytes(found.render(result).encode())
    for reason in reasons:
        _log.warning("WARNING: %s", reason)
    return result


def _refuse_unused(flags: Mapping[str, Any], has_samples: bool) -> None:
    """A flag of the other kind of backtest would change nothing, against what its user expects."""
    declared = flags_of(*BACKTEST_FLAGS)
    for name in _OF_LISTS if has_samples else _OF_CLICKS:
        value, default = flags[name], declared[name].default
        if value is not None and (default is None or value != default):
            fix = "lists. Drop it, or --samples" if has_samples else "clicks. Give --samples"
            raise DienError(f"{declared[name].spellings[0]} is for a backtest of {fix}.")


def _report_file(where: PathLike, inputs: Iterable[Table | None]) -> OutputFile:
    """It replaces an earlier report without being asked, and so nothing else."""
    file = Location.parse(where)
    if not file.name.lower().endswith((".html", ".htm")):
        raise DienError(f"{file} cannot be the report. Give --report a file that ends in .html.")
    (page := OutputFile(file, overwrite=True, flag="--report")).check(inputs)
    if file.exists() and (earlier := file.read_bytes()) and _TITLE not in earlier:
        raise DienError(f"{file} exists, and is no backtest's report. Choose another --report.")
    return page
