"""A shop's other lists, each beside its simplest rivals, for `quality shop`.

`events` are Online Retail's orders before November 2011, and `later` those of November.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import dien_batch
from benchmarks.measuring import print_header, print_row, work_folder

_AS_OF, _MONTH = pd.Timestamp("2011-11-01T00:00Z"), pd.Timedelta(days=30)
_K = 10
_CAMPAIGN_ITEMS = _AUDIENCE_SIZE = 100
_USERS_FOR_RULES, _STORES = 60, 3


def audiences(bundle: Path, events: pd.DataFrame, later: pd.DataFrame) -> None:
    """Each best seller gets the best customers who never bought it. How many of them then did?"""
    campaign = events["item_id"].value_counts()[:_CAMPAIGN_ITEMS].reset_index()[["item_id"]]

    def buyers(**flags: Any) -> dict[str, int]:
        result = dien_batch.backtest(
            bundle,
            histories=pd.concat([events, later]),
            as_of=_AS_OF,
            available=campaign,
            top_users=_AUDIENCE_SIZE,
            exclude_seen=True,
            **flags,
        )
        return {name: method["hits"] for name, method in result["methods"].items()}

    hits = buyers() | {"model, `--without-activity`": buyers(without_activity=True)["model"]}
    bought = events[["user_id", "item_id"]].drop_duplicates()
    for days in (30, 90):
        weights = 0.5 ** ((_AS_OF - events["timestamp"]) / pd.Timedelta(days=days))
        ranks = weights.groupby(events["user_id"]).sum().rank(ascending=False).rename("rank")
        pairs = campaign.merge(ranks.reset_index(), how="cross")
        unseen = pairs.merge(bought, how="left", indicator=True).query("_merge == 'left_only'")
        hits[f"most active, with a half-life of {days} days"] = buyers(lists=unseen)["lists"]
    print_header("audiences", "buyers")
    for name, count in hits.items():
        print_row(name, count)


def complements(bundle: Path, events: pd.DataFrame, later: pd.DataFrame) -> None:
    """Given one item of a later basket, the NDCG of its related items on the rest of the basket."""
    keys, as_related = ["order_id", "item_id"], {"item_id": "related_id"}
    past, queries = (table[keys].drop_duplicates() for table in (events, later))
    queries["others"] = queries.groupby("order_id")["item_id"].transform("size") - 1
    queries = queries[queries["others"] > 0]

    with work_folder() as work:
        dien_batch.related(bundle, work / "lists", kind="together", top_k=_K)
        together = pd.read_parquet(work / "lists")
    shared = past.merge(past.rename(columns=as_related)).value_counts(["item_id", "related_id"])
    recent = events["item_id"][events["timestamp"] > _AS_OF - _MONTH].value_counts()
    popular = recent[: _K + 1].reset_index().rename(columns=as_related)
    methods = {  # each item's related ones, the best first
        "`together`": together,
        "counts of shared baskets": shared.reset_index(),
        "most popular": queries[["item_id"]].drop_duplicates().merge(popular, how="cross"),
    }

    discounts = 1 / np.log2(np.arange(_K) + 2)
    ideal = discounts.cumsum()[queries["others"].clip(upper=_K) - 1]
    by_basket = {}
    print_header("complements", "NDCG, each basket counting once", "the lead of `together`")
    for name, lists in methods.items():
        best = lists.query("item_id != related_id").groupby("item_id").head(_K)
        best = best.assign(gain=discounts[best.groupby("item_id").cumcount()])
        hits = queries.merge(best).merge(queries.rename(columns=as_related))
        gains = hits.groupby(keys)["gain"].sum().reindex(pd.MultiIndex.from_frame(queries[keys]))
        by_basket[name] = (gains.fillna(0) / ideal).groupby(level="order_id").mean()
        lead = by_basket["`together`"] - by_basket[name]
        margin = 1.96 * stats.sem(lead)
        print_row(name, f"{by_basket[name].mean():.4f}", f"{lead.mean():+.4f} ±{margin:.4f}")


def rules(bundle: Path, events: pd.DataFrame, items: pd.DataFrame) -> None:
    """Under each rule, the share of the exhaustive lists' total score that retrieval keeps."""
    users = events["user_id"].drop_duplicates().sample(_USERS_FOR_RULES, random_state=0)
    histories, scorer = events[events["user_id"].isin(users)], dien_batch.Scorer(bundle)
    items = items.assign(price_band=pd.qcut(items["price"], 10, labels=False))

    def lists(options: dict[str, Any], tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        settings = dien_batch.Options.model_validate({"top_k": _K, "as_of": _AS_OF} | options)
        scores = scorer.score(None, histories, options=settings, **{"available": items} | tables)
        return scores.scored.to_pandas().merge(items)

    stores = {
        "users": pd.DataFrame({"user_id": users, "store": np.arange(len(users)) % _STORES}),
        "available": pd.concat(
            items.sample(frac=0.5, random_state=store).assign(store=store)
            for store in range(_STORES)
        ),
    }
    cases: dict[str, tuple[dict[str, Any], dict[str, pd.DataFrame]]] = {
        "none": ({}, {}),
        "`--exclude-seen`": ({"exclude_seen": True}, {}),
        "`--only-seen`": ({"only_seen": True}, {}),
        "`--exclude` each user's best 50": ({}, {"exclude": lists({"top_k": 50}, {})}),
        "`--available-by` store, each with half of the items": ({"available_by": "store"}, stores),
        "`--active-since` a month before": ({"active_since": _AS_OF - _MONTH}, {}),
        "`--max-per` 2 in each of ten price bands": ({"max_per": {"price_band": 2}}, {}),
    }
    print_header("rule", "score kept", "with `--boost price`", "rows missing")
    for name, (options, tables) in cases.items():
        shares, missing = [], 0
        for boost in (None, "price"):
            retrieved, exhaustive = (
                lists(options | {"boost": boost, "exhaustive": flag}, tables)
                for flag in (False, True)
            )
            kept, total = ((x["score"] * x.get(boost, 1)).sum() for x in (retrieved, exhaustive))
            shares.append(f"{kept / total:.1%}")
            missing += len(exhaustive) - len(retrieved)
        print_row(name, *shares, missing)
