"""Making lists as the job would have, and comparing them with what the users did next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._period import period_of
from dien_batch.evaluation._setup import Findings, Setup, open_given
from dien_batch.evaluation._skipped import doubt_skipped
from dien_batch.evaluation.lists._comparison import compare, compare_audiences
from dien_batch.evaluation.lists._methods import Methods
from dien_batch.evaluation.lists._past_and_future import PastAndFuture, read_some_users
from dien_batch.evaluation.lists._report import ItemNames, render_backtest
from dien_batch.evaluation.lists._trust import find_doubts, find_leaks
from dien_batch.options import BacktestOptions, ListOptions, Options
from dien_batch.scoring import Available, Bundle, check_catalog, open_available
from dien_batch.tables import (
    UNKNOWN,
    Mask,
    Table,
    Timing,
    canonical_ids,
    example_ids,
    open_table,
    require_column,
)


def backtest_lists(setup: Setup, own: BacktestOptions) -> Findings:
    options, model = setup.options, setup.model
    options.require_tables(own.users, own.available)
    if options.top_users and own.available is None:
        raise DienError("--top-users needs the items as --available.")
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
    exclude = _read_pairs(own.exclude, "exclude", setup, data)
    if (given := _read_pairs(own.lists, "lists", setup, data)) is not None:
        data = data.with_items(canonical_ids(given.column(1), given.column_names[1]))
    allowed = _allowed_items(setup, data, available)
    catalog = allowed.offered[data.items.translation_to(allowed.items)]
    leaks = find_leaks(setup, data)

    methods = Methods(setup, data, allowed, exclude)
    methods.require_stock()
    timing = model.encoders.timing or Timing.fit(data.histories, setup.clock)
    worth = methods.worth(data.truth)
    lists = {name: methods.model(name) for name in setup.bundles}
    lists |= {} if given is None else {"lists": methods.given(given)}
    lists |= methods.baselines(timing)

    figures: dict[str, Any] = {
        "k": methods.k,
        "options": options.model_dump(include=set(ListOptions.model_fields)),
        "truth_period": period_of(data.truth_times, timing),
        "items": int(catalog.sum()),
        "users_with_truth": data.users_with_truth,
        "share_of_users_read": data.share_read,
        **(compare_audiences if options.top_users else compare)(
            data, lists, methods.k, catalog, worth
        ),
    }
    gains, doubts = figures["ndcg_differences"], doubt_skipped(model.encoders, *data.unusable)
    return Findings(
        figures,
        is_worse="against" in gains and gains["against"]["model"] == "worse",
        leaks=leaks,
        doubts=doubts + find_doubts(setup, data, lists, catalog),
        render=lambda result: render_backtest(result, data, lists, item_names),
    )


def _allowed_items(setup: Setup, data: PastAndFuture, available: Table | None) -> Available:
    """What is available; or else what has not left the catalog."""
    options, columns, model = setup.options, setup.columns, setup.model
    catalog = _catalog(data, setup.bundles, options)
    if available is None:
        for encoders in (bundle.encoders for bundle in setup.bundles.values()):
            catalog[data.items.encode(encoders.items.decode(encoders.retired))] = False
        table = pa.table({columns.item_id: data.items.decode(np.flatnonzero(catalog))})
    else:
        table = open_available(available, columns, options).read()
    allowed = Available.read(table, columns, options)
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


def _read_pairs(where: Any, role: str, setup: Setup, data: PastAndFuture) -> pa.Table | None:
    """The user, the item and, of lists, the rank; for the users who were read."""
    if where is None:
        return None
    source, keys = open_table(where, role), ["user_id", "item_id", *["rank"] * (role == "lists")]
    names = [require_column(source.schema, getattr(setup.columns, key), key, role) for key in keys]
    source = source.select(names)
    table = read_some_users(source, names[0], lambda ids: data.users.encode(ids) != UNKNOWN)
    for name, known in zip(names, (data.users, data.items), strict=False):
        if not known.encode(canonical_ids(table[name], name)).any() and (
            source.rows or role == "lists"
        ):
            raise DienError(
                f"No {name} of the {role} table, such as "
                f"{example_ids(canonical_ids(source.head()[name], name))}, is in the histories, "
                f"which have {example_ids(known.ids)}. Check that both spell ids alike."
            )
    return table
