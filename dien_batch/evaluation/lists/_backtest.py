"""Making lists as the job would have, and comparing them with what the users did next."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._terminal import show_progress
from dien_batch.evaluation._period import period_of
from dien_batch.evaluation._setup import Findings, Setup, open_given
from dien_batch.evaluation.lists._comparison import compare
from dien_batch.evaluation.lists._past_and_future import PastAndFuture, read_some_users
from dien_batch.evaluation.lists._report import ItemNames, render_backtest
from dien_batch.evaluation.lists._trust import find_doubts, find_leaks
from dien_batch.options import BacktestOptions, ListOptions, Options
from dien_batch.retrieval import Cap, Pairs, baseline_lists
from dien_batch.scoring import (
    Available,
    Bundle,
    Cohort,
    Scores,
    check_catalog,
    cpu_cores,
    open_users,
)
from dien_batch.tables import (
    UNKNOWN,
    Mask,
    Table,
    Timing,
    Vocabulary,
    canonical_ids,
    example_ids,
    open_table,
    require_column,
)

_COHORT_USERS = 2000


def backtest_lists(setup: Setup, own: BacktestOptions) -> Findings:
    options, model = setup.options, setup.model
    assert options.top_k
    if own.histories is None:
        raise DienError("Give --histories to judge lists, or --samples to judge a click model.")
    if (own.as_of is None) == (own.truth is None):
        raise DienError(
            "Give either --as-of, to cut the histories in two, or --truth. "
            "To judge a click model on impressions, give --samples."
        )
    for name, bundle in setup.bundles.items():
        if len(setup.options_of(name).context) < len(fields := bundle.encoders.context):
            raise DienError(
                f"--{name} uses the context features {', '.join(x.spec.name for x in fields)}. "
                "Give each a value with --context NAME=VALUE, or judge it with --samples."
            )
    histories, truth = open_table(own.histories, "histories"), open_given(own.truth, "truth")
    available = open_given(own.available, "available")
    item_names = ItemNames.open(open_given(own.items, "items"), setup.columns)
    data = PastAndFuture.read(histories, truth, setup, own.max_users)
    data = data.with_items(model.encoders.items.ids)
    allowed = _allowed_items(setup, data, available)
    catalog = data.items.translation_to(allowed.items) != UNKNOWN
    leaks = find_leaks(setup, data)

    lists = {name: _model_lists(name, setup, data, allowed) for name in setup.bundles}
    lists |= _baseline_lists(data, options, allowed)

    timing = model.encoders.timing or Timing.fit(data.histories, setup.clock)
    figures: dict[str, Any] = {
        "k": options.top_k,
        "options": options.model_dump(include=set(ListOptions.model_fields)),
        "truth_period": period_of(data.truth_times, timing),
        "items": int(catalog.sum()),
        "users_with_truth": data.users_with_truth,
        "share_of_users_read": data.share_read,
        **compare(data, lists, options.top_k, catalog),
    }
    gains = figures["ndcg_differences"]
    return Findings(
        figures,
        is_worse="against" in gains and gains["against"]["model"] == "worse",
        leaks=leaks,
        doubts=find_doubts(setup, data, lists, catalog),
        render=lambda result: render_backtest(result, data, lists, item_names),
    )


def _allowed_items(setup: Setup, data: PastAndFuture, available: Table | None) -> Available:
    """What is available; or else what has not left the catalog."""
    options, columns, model = setup.options, setup.columns, setup.model
    catalog = _catalog(data, setup.bundles, options)
    if available is None:
        for encoders in (bundle.encoders for bundle in setup.bundles.values()):
            catalog[data.items.encode(encoders.items.decode(encoders.retired))] = False
        allowed = Available(Vocabulary(data.items.decode(np.flatnonzero(catalog))), pa.binary(), {})
    else:
        needed = Available.needed(available.schema, columns, options.max_per)
        allowed = Available.read(available.select(needed).read(), columns, options.max_per)
    check_catalog(model.encoders, model.retriever, options, allowed if available else None)
    return allowed.where(catalog[allowed.items.translation_to(data.items)])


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
                f"--{name} knows no item of the histories, which have "
                f"{example_ids(data.histories.items.ids)} where the model has "
                f"{example_ids(bundles[name].encoders.items.ids)}. "
                "Check that they spell item ids as in training."
            )
    if "against" not in known:
        return known["model"] if options.reject_unknown_items else known["model"] | in_past
    if not (known["model"] & known["against"]).any():
        raise DienError("--model and --against have no item in common. Check the two bundles.")
    return known["model"] & known["against"]


def _model_lists(name: str, setup: Setup, data: PastAndFuture, items: Available) -> Pairs:
    """By the job's own steps, a cohort of users on each core."""
    engine, options, columns = setup.engine(name), setup.options_of(name), setup.columns
    source = setup.users and open_users(setup.users, engine.encoders, columns)
    profiles = None
    if source:
        user = require_column(source.schema, columns.user_id, "user_id", source.role)
        profiles = read_some_users(source, user, lambda ids: data.rows_of(ids) >= 0)
    has_list = (data.table_rows >= 0) & data.has_list[data.table_rows]
    cohort_of = np.where(has_list, data.table_rows // _COHORT_USERS, -1)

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
    """For the users whom the job would make a list for."""
    assert options.top_k
    places = data.items.translation_to(items.items)
    caps = [Cap(items.values[name][places], limit) for name, limit in options.max_per.items()]
    eligible = (places != UNKNOWN) & (data.statistics.counts > 0)
    query = replace(data.query, eligible=eligible, exclude_seen=options.exclude_seen)
    lists = baseline_lists(data.statistics, query, options.top_k, bool(options.as_of), caps)
    return {name: pairs.where(data.has_list[pairs.rows]) for name, pairs in lists.items()}
