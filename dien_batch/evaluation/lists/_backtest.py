"""Making lists as the job would have, and comparing them with what the users did next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation._checks import list_leaks, list_problems
from dien_batch.evaluation._comparison import compare_lists, distinct_methods
from dien_batch.evaluation._report import render_lists
from dien_batch.evaluation._setup import Judgement, Setup, truth_period
from dien_batch.evaluation.lists._data import ListData
from dien_batch.evaluation.lists._methods import ListMaker
from dien_batch.options import BacktestOptions, ListOptions
from dien_batch.retrieval import Pairs
from dien_batch.tables import Mask, is_text, plain_type

_LENGTHS = {"1-2": 1, "3-5": 3, "6-10": 6, "11-20": 11, "21-50": 21, "51+": 51}  # where each starts


def backtest_lists(setup: Setup, flags: BacktestOptions) -> Judgement:
    _check_flags(setup, flags)
    if catalog := flags.items:  # it is only for the report, but checked before all the work
        texts = [field.name for field in catalog.schema if is_text(plain_type(field.type))]
        catalog = catalog.select([*setup.require_columns(catalog, "item_id"), *texts])
    data = ListData(setup, flags)
    leaks = list(list_leaks(setup, data))

    maker, targets = ListMaker(setup, data), data.queries.targets
    lists = {name: maker.of_model(name) for name in setup.bundles}
    if data.given is not None:
        lists["lists"] = maker.of_table(data.given)
    baselines, same_as = distinct_methods(maker.of_baselines())
    lists |= baselines

    if setup.options.top_users:
        # Users and items swap places, so the intervals are over items.
        targets = targets.where(data.listable[targets.items])
        boosts, targets = maker.boosts(targets), maker.as_audiences(targets)
        items = np.arange(targets.rows.max(initial=0) + 1) % data.items.size
        figures = compare_lists(lists, targets, items, maker.k, boosts)
        figures |= {"items_with_truth": figures["users"], "users": len(data.judged_users.ids)}
    else:
        figures = _compare_in_detail(data, lists, maker)
    figures = {
        "k": maker.k,
        "options": setup.options.model_dump(include=set(ListOptions.model_fields)),
        "truth_period": truth_period(data.truth_times, data.log.timing),
        "scored_every": data.log.recipe.scored_every if setup.as_of else None,
        "cut_offs": len(np.unique(data.queries.cut_offs)),
        "items": int(data.listable.sum()),
        "users_with_truth": data.users_with_truth,
        "share_of_users_judged": data.share_judged,
        "share_with_history": data.share_with_history,
        "same_as": same_as,
        **figures,
    }
    # Under --boost a list is meant to earn more, and may rightly have fewer hits.
    gains = figures.get("value_differences", figures["ndcg_differences"])
    return Judgement(
        figures,
        worse_than=[name for name, gain in gains.items() if gain["model"] == "worse"],
        leaks=leaks,
        problems=list(list_problems(setup, data, lists, targets)),
        render=lambda result: render_lists(result, data, lists, catalog),
    )


def _check_flags(setup: Setup, flags: BacktestOptions) -> None:
    setup.options.require_tables(flags.users, flags.available)
    if setup.options.top_users and flags.available is None:
        raise DienError("--top-users needs the items as --available.")
    if flags.histories is None:
        raise DienError("Give --histories to judge lists, or --samples to judge a click model.")
    if (flags.as_of is None) == (flags.truth is None):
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


def _compare_in_detail(
    data: ListData, lists: Mapping[str, Pairs], maker: ListMaker
) -> dict[str, Any]:
    """Against all the targets, and against those of each history length and of new items.

    An empty list is a miss, and so is a target that no list may hold. `coverage` is the share of
    the listable items that are in some list. `median_events` is the median listed item's events
    before the first cut-off, which shows a bias to popular items.
    """
    queries, counts, listable = data.queries, data.statistics.counts, data.listable

    def figures(chosen: Mask) -> dict[str, Any]:
        targets = queries.targets.where(chosen)
        found = compare_lists(lists, targets, queries.users, maker.k, maker.boosts(targets))
        has_target = np.bincount(targets.rows, minlength=len(queries)) > 0
        for name, method in found["methods"].items():
            rows, items = lists[name].where(has_target[lists[name].rows])
            method["coverage"] = int(listable[np.unique(items)].sum()) / max(int(listable.sum()), 1)
            method["median_events"] = float(np.median(counts[items])) if len(items) else None
            method["users_without_list"] = found["lists"] - len(np.unique(rows))
        return found

    rows, items = queries.targets
    spans = np.digitize(data.lengths[rows], list(_LENGTHS.values())) - 1
    by_length = {title: figures(spans == span) for span, title in enumerate(_LENGTHS)}
    is_seen = data.log.histories.has_seen(queries.users[rows], items, queries.ends[rows])
    return {
        **figures(np.ones(len(rows), bool)),
        "truth_median_events": float(np.median(counts[items])),
        "by_history_length": {title: part for title, part in by_length.items() if part["users"]},
        "new_items": {"to_the_user": figures(~is_seen), "to_the_log": figures(counts[items] == 0)},
    }
