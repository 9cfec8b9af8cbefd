"""Making lists as the job would have, and comparing them with what the users did next."""

from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.evaluation._period import period_of
from dien_batch.evaluation._setup import Judgement, Setup
from dien_batch.evaluation.lists._comparison import (
    compare_in_detail,
    compare_lists,
    distinct_methods,
)
from dien_batch.evaluation.lists._methods import Methods
from dien_batch.evaluation.lists._report import ItemNames, render_backtest
from dien_batch.evaluation.lists._trial import Trial
from dien_batch.evaluation.lists._trust import find_doubts, find_leaks
from dien_batch.options import BacktestOptions, ListOptions
from dien_batch.scoring import (
    Available,
    available_with_model_features,
    check_catalog,
    open_available,
)
from dien_batch.tables import (
    UNKNOWN,
    Mask,
    Table,
    canonical_ids,
    example_ids,
    find_column,
    open_given,
    open_table,
    require_column,
)

_NO_QUERIES = (
    "No user has events both before and after a cut-off, so no list can be judged. For anonymous "
    "sessions, give --scored-every 0."
)
_ONLY_SEEN = "All that users did next is with items that they had seen. Drop --exclude-seen."


def backtest_lists(setup: Setup, own: BacktestOptions) -> Judgement:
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
    trial = Trial.read(histories, truth, setup, own.max_users)
    if not trial.queries.sizes.any():
        raise DienError(_NO_QUERIES if trial.share_known < 0.5 else _ONLY_SEEN)
    trial = trial.with_items(model.encoders.items.ids)
    exclude = _read_pairs(own.exclude, "exclude", setup, trial)
    if (given := _read_pairs(own.lists, "lists", setup, trial)) is not None:
        trial = trial.with_items(canonical_ids(given.column(1), given.column_names[1]))
    allowed = _allowed_items(setup, trial, available)
    catalog = allowed.offered[trial.items.translation_to(allowed.items)]
    leaks = find_leaks(setup, trial)

    methods, targets = Methods(setup, trial, allowed, exclude), trial.queries.targets
    methods.require_stock()
    boosts = methods.boosts(targets)
    lists = {name: methods.model(name) for name in setup.bundles}
    lists |= {} if given is None else {"lists": methods.given(given)}
    baselines, same_as = distinct_methods(methods.baselines())
    lists |= baselines

    if options.top_users:
        chosen = catalog[targets.items]
        targets = methods.as_audiences(targets.where(chosen))
        items = np.arange(targets.rows.max(initial=0) + 1) % trial.items.size
        figures = compare_lists(
            lists, targets, items, methods.k, None if boosts is None else boosts[chosen]
        )
        figures |= {"items_with_truth": figures["users"], "users": len(trial.judged_users.ids)}
    else:
        figures = compare_in_detail(trial, lists, methods.k, catalog, boosts)
    figures = {
        "k": methods.k,
        "options": options.model_dump(include=set(ListOptions.model_fields)),
        "truth_period": period_of(trial.truth_times, trial.log.timing),
        "scored_every": trial.log.recipe.scored_every if setup.as_of else None,
        "cut_offs": len(np.unique(trial.queries.cut_offs)),
        "items": int(catalog.sum()),
        "users_with_truth": trial.users_with_truth,
        "share_of_users_judged": trial.share_judged,
        "share_with_history": trial.share_known,
        "same_as": same_as,
        **figures,
    }
    # Under --boost a list is meant to earn more, and may rightly have fewer hits.
    gains = figures.get("value_differences", figures["ndcg_differences"])
    return Judgement(
        figures,
        worse_than=[name for name, gain in gains.items() if gain["model"] == "worse"],
        leaks=leaks,
        doubts=trial.doubts + find_doubts(setup, trial, lists, targets, catalog),
        render=lambda result: render_backtest(result, trial, lists, item_names),
    )


def _allowed_items(setup: Setup, trial: Trial, available: Table | None) -> Available:
    """What is available; or else what has not left the catalog."""
    options, columns, model = setup.options, setup.columns, setup.model
    catalog = _catalog(setup, trial)
    if available is None:
        for encoders in (bundle.encoders for bundle in setup.bundles.values()):
            catalog[trial.items.encode(encoders.items.decode(encoders.retired))] = False
        table = pa.table({columns.item_id: trial.items.decode(np.flatnonzero(catalog))})
    else:
        table = open_available(available, columns, options).read()
    allowed = Available.read(table, columns, options)
    allowed = available_with_model_features(allowed, model.encoders, options)
    check_catalog(trial.encoders["model"], model.retriever, options, allowed if available else None)
    return allowed.where(catalog[allowed.items.translation_to(trial.items)])


def _catalog(setup: Setup, trial: Trial) -> Mask:
    """[items]: what lists may hold. Two models get only the items that both know."""
    options, bundles, in_past = setup.options, setup.bundles, np.zeros(trial.items.size, bool)
    for part in trial.log.events.between(-np.inf, trial.queries.cut_offs.max()).parts():
        in_past[part.items] = True
    known = {x: trial.items.translation_to(trial.encoders[x].items) != UNKNOWN for x in bundles}
    for name, is_known in known.items():
        if not (is_known & in_past).any():
            raise DienError(
                f"--{name} knows no item of the histories, which have "
                f"{example_ids(trial.log.histories.items.ids)} where the model has "
                f"{example_ids(bundles[name].encoders.items.ids)}. "
                "Check that they spell item ids as in training."
            )
    if "against" not in known:
        return known["model"] if options.reject_unknown_items else known["model"] | in_past
    if not (known["model"] & known["against"]).any():
        raise DienError("--model and --against have no item in common. Check the two bundles.")
    return known["model"] & known["against"]


def _read_pairs(where: Any, role: str, setup: Setup, trial: Trial) -> pa.Table | None:
    """The user, the item and, of lists, the rank and any time; for the judged users."""
    if where is None:
        return None
    source, keys = open_table(where, role), ["user_id", "item_id", *["rank"] * (role == "lists")]
    names = [require_column(source.schema, getattr(setup.columns, key), key, role) for key in keys]
    time = find_column(source.schema, setup.columns.timestamp)
    names += [time] if time and role == "lists" else []
    source = source.select(names)
    table = trial.of_judged_users(source)
    for name, known in zip(names, (trial.log.histories.users, trial.items), strict=False):
        columns = (canonical_ids(batch[name], name) for batch in source.batches())
        if not any(known.encode(ids).any() for ids in columns) and (source.rows or role == "lists"):
            raise DienError(
                f"No {name} of the {role} table, such as "
                f"{example_ids(canonical_ids(source.head()[name], name))}, is in the histories, "
                f"which have {example_ids(known.ids)}. Check that both spell ids alike."
            )
    return table
