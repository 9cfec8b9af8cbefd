"""Making lists as the job would have, and comparing them with what the users did next."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.evaluation._leaks import histories_hold_answers, trained_on_answers
from dien_batch.evaluation.lists._comparison import compare
from dien_batch.evaluation.lists._past_and_future import PastAndFuture, read_some_users
from dien_batch.evaluation.lists._report import ItemNames, render_backtest
from dien_batch.retrieval import Cap, Pairs, baseline_lists
from dien_batch.scoring import (
    Available,
    Bundle,
    Cohort,
    Device,
    Engine,
    EngineChoice,
    Hardware,
    Options,
    Scores,
    check_catalog,
    cpu_cores,
    open_engine,
    open_users,
)
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Mask,
    TableLike,
    TimeUnit,
    Vocabulary,
    canonical_ids,
    open_table,
    require_column,
)

_COHORT_USERS = 2000
_LIST_OPTIONS = {
    "exclude_seen",
    "exhaustive",
    "without_popularity",
    "max_per",
    "reject_unknown_items",
}
_log = logging.getLogger(__name__)


def backtest(
    model: PathLike,
    *,
    histories: PathLike | TableLike,
    as_of: str | date | float | None = None,
    truth: PathLike | TableLike | None = None,
    k: int = 10,
    against: PathLike | None = None,
    users: PathLike | TableLike | None = None,
    available: PathLike | TableLike | None = None,
    max_per: Mapping[str, int] | None = None,
    reject_unknown_items: bool = False,
    exclude_seen: bool = False,
    exhaustive: bool = False,
    without_popularity: bool = False,
    max_users: int = 50_000,
    report: PathLike | None = None,
    items: PathLike | TableLike | None = None,
    columns: Mapping[str, str] | None = None,
    time_unit: TimeUnit | None = None,
    time_zone: str | None = None,
    device: Device = "auto",
    allow_tf32: bool = False,
    engine: EngineChoice = "auto",
) -> dict[str, Any]:
    """Judge a bundle's lists beside simple baselines. Each argument is the flag of
    `dien-batch backtest` that has its name.

    Returns:
        What `--json` prints. Its "passed" is false if the model is clearly worse than `against`.
    """
    if (as_of is None) == (truth is None):
        raise DienError("Give either --as-of, to cut the histories in two, or --truth.")
    if max_users < 1:
        raise DienError(f"max_users must be at least 1, not {max_users}.")
    page = None if report is None else _report_file(report)
    given = {"model": model, "against": against}
    bundles = {name: _load(where) for name, where in given.items() if where is not None}
    names = bundles["model"].encoders.columns.updated(columns or {}, "--column")
    flags = {
        "columns": names.model_dump(exclude_none=True),
        "top_k": k,
        "max_per": max_per or {},
        "reject_unknown_items": reject_unknown_items,
        "exclude_seen": exclude_seen,
        "exhaustive": exhaustive,
        "without_popularity": without_popularity,
        "as_of": as_of,
        "time_unit": time_unit,
        "time_zone": time_zone,
    }
    options, clock = Options().updated(flags, "the options"), Clock(time_unit, time_zone)
    item_names = ItemNames.open(items, names)

    cutoff = None if options.as_of is None else clock.parse(options.as_of, "--as-of")
    future = cutoff or open_table(truth, "truth")
    features = [name for bundle in bundles.values() for name in bundle.encoders.event_columns]
    data = PastAndFuture.read(
        open_table(histories, "histories"), future, names, clock, max_users, features
    )
    data = data.with_items(bundles["model"].encoders.items.ids)
    catalog = _catalog(data, bundles, options)
    allowed = Available(Vocabulary(data.items.decode(np.flatnonzero(catalog))), pa.binary(), {})
    if available is not None:
        source = open_table(available, "available")
        table = source.select(Available.needed(source.schema, names, options.max_per)).read()
        allowed = Available.read(table, names, options.max_per)
    first = bundles["model"]
    check_catalog(first.encoders, first.retriever, options, None if available is None else allowed)
    allowed = allowed.where(catalog[allowed.items.translation_to(data.items)])
    catalog = data.items.translation_to(allowed.items) != UNKNOWN
    found = [
        trained_on_answers(f"--{name}", bundle.manifest.latest_event, cutoff, data, clock)
        for name, bundle in bundles.items()
    ]
    warnings = list(filter(None, [*found, None if cutoff else histories_hold_answers(data)]))

    lists = {}
    for name, bundle in bundles.items():
        opened = open_engine(bundle, Hardware(device, allow_tf32, engine))
        lists[name] = _model_lists(opened, options, data, users, allowed)
    lists |= _baseline_lists(data, options, allowed)

    result = {
        "k": k,
        "as_of": options.as_of,
        "options": options.model_dump(include=_LIST_OPTIONS),
        "items": int(catalog.sum()),
        "users_with_truth": data.users_with_truth,
        "share_of_users_read": data.share_read,
        "seen_answers": bool(warnings),
        "warnings": warnings,
        **compare(data, lists, k, catalog),
    }
    result["passed"] = result["ndcg_differences"].get("against", {}).get("model") != "worse"
    if page:
        page.write_bytes(render_backtest(result, data, lists, item_names).encode())
    for warning in warnings:
        _log.warning(
            "WARNING: THE ANSWERS HAVE BEEN SEEN, so these figures are too good. %s", warning
        )
    return result


def _report_file(where: PathLike) -> Location:
    file = Location.parse(where)
    if not file.name.lower().endswith((".html", ".htm")) or (file.exists() and not file.is_file()):
        raise DienError(f"{file} cannot be the report. Give --report a file that ends in .html.")
    return file


def _load(where: PathLike) -> Bundle:
    bundle = Bundle.load(Location.parse(where))
    if bundle.encoders.context:
        raise DienError(
            f"{where} uses context features, so it cannot make lists of its own. Score labelled "
            "candidates with it, and judge them with `dien-batch evaluate`."
        )
    return bundle


def _catalog(data: PastAndFuture, bundles: Mapping[str, Bundle], options: Options) -> Mask:
    """[items]: what lists may hold. Two models get only the items that both know."""
    in_past = data.statistics.counts > 0
    known = {
        name: data.items.translation_to(bundle.encoders.items) != UNKNOWN
        for name, bundle in bundles.items()
    }
    for name, is_known in known.items():
        if not (is_known & in_past).any():
            raise DienError(
                f"--{name} knows no item of the histories. "
                "Check that they spell item ids as in training."
            )
    if "against" not in known:
        return known["model"] if options.reject_unknown_items else known["model"] | in_past
    if not (known["model"] & known["against"]).any():
        raise DienError("--model and --against have no item in common. Check the two bundles.")
    return known["model"] & known["against"]


def _model_lists(
    engine: Engine, options: Options, data: PastAndFuture, users: TableLike | None, items: Available
) -> Pairs:
    """By the job's own steps, a cohort of users on each core."""
    columns = engine.encoders.columns.updated(options.columns, "--column")
    source = (
        None if users is None else open_users(open_table(users, "users"), engine.encoders, columns)
    )
    profiles = None
    if source:
        user = require_column(source.schema, columns.user_id, "user_id", source.role)
        profiles = read_some_users(source, user, lambda ids: data.rows_of(ids) >= 0)
    cohort_of = data.table_rows // _COHORT_USERS

    def make_lists(number: int) -> pa.Table:
        histories = data.table.filter(cohort_of == number)
        cohort = Cohort(engine.encoders, options, histories, profiles, items)
        return Scores.collect(engine, cohort, None).scored

    cohorts = np.unique(cohort_of[cohort_of >= 0]).tolist()
    parts = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64))]
    with (
        ThreadPoolExecutor(cpu_cores()) as pool,
        show_progress("Listing", lambda: (len(parts) - 1) / max(len(cohorts), 1)),
    ):
        for table in pool.map(make_lists, cohorts):
            rows = data.rows_of(canonical_ids(table[columns.user_id], columns.user_id))
            listed = data.items.encode(canonical_ids(table[columns.item_id], columns.item_id))
            parts.append(Pairs(rows, listed))
    return Pairs.merge(parts)


def _baseline_lists(data: PastAndFuture, options: Options, items: Available) -> dict[str, Pairs]:
    """For the users whom the job would make a list for: those of the histories table."""
    assert options.top_k
    in_table = np.unique(data.table_rows[data.table_rows >= 0])
    places = data.items.translation_to(items.items)
    caps = [Cap(items.values[name][places], limit) for name, limit in options.max_per.items()]
    eligible = (places != UNKNOWN) & (data.statistics.counts > 0)
    query = replace(data.query, eligible=eligible, exclude_seen=options.exclude_seen)
    lists = baseline_lists(data.statistics, query, options.top_k, bool(options.as_of), caps)
    return {name: pairs.where(np.isin(pairs.rows, in_table)) for name, pairs in lists.items()}
