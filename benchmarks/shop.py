"""A shop's other lists, each beside its simplest rivals.

python benchmarks/shop.py rules BUNDLE RETAIL
python benchmarks/shop.py audiences BUNDLE RETAIL
python benchmarks/shop.py together BUNDLE RETAIL
python benchmarks/shop.py similar BUNDLE ITEMS.parquet

RETAIL has events.parquet and held_out.parquet, both with an order_id, and items.parquet with a
price. The bundle is trained on its events.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
from scipy import stats

import dien_batch

_PAIR, _K = ["user_id", "item_id"], 10
_PATH = click.Path(exists=True, path_type=Path)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=_PATH)
@click.argument("data", type=_PATH)
@click.option("--users", type=click.IntRange(min=1), default=500, show_default=True)
def rules(bundle: Path, data: Path, users: int) -> None:
    """The share of the exhaustive lists' total boosted score that retrieval keeps."""
    events, items, _, as_of = _read(data)
    recently = as_of - pd.Timedelta(days=30)
    chosen = events.user_id.drop_duplicates().sample(users, random_state=0)
    events, scorer = events[events.user_id.isin(chosen)], dien_batch.Scorer(bundle)
    items = items.assign(band=pd.qcut(items.price, 10, labels=False))
    stores = {
        "users": pd.DataFrame({"user_id": chosen, "store": np.arange(users) % 3}),
        "available": pd.concat(
            items.sample(frac=0.5, random_state=n).assign(store=n) for n in range(3)
        ),
    }

    def lists(options: dict[str, object], tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        given = dien_batch.Options.model_validate({"top_k": _K, "as_of": as_of} | options)
        scores = scorer.score(None, events, options=given, **{"available": items} | tables)
        return scores.scored.to_pandas().merge(items)

    sent = {"exclude": lists({"top_k": 50}, {})}
    cases: dict[str, tuple[dict[str, object], dict[str, pd.DataFrame]]] = {
        "none": ({}, {}),
        "`--exclude-seen`": ({"exclude_seen": True}, {}),
        "`--only-seen`": ({"only_seen": True}, {}),
        "`--exclude` each user's best 50": ({}, sent),
        "`--available-by`, half of the items in each of 3 stores": (
            {"available_by": "store"},
            stores,
        ),
        "`--active-since` 30 days before": ({"active_since": recently}, {}),
        "`--max-per` 2 of a tenth by price": ({"max_per": {"band": 2}}, {}),
    }
    click.echo(f"| rule | kept | with `--boost price` | rows missing |\n|{' --- |' * 4}")
    for name, (options, tables) in cases.items():
        kept, missing = [], 0
        for boost in (None, "price"):
            found, best = (
                lists(options | {"boost": boost, "exhaustive": flag}, tables)
                for flag in (False, True)
            )
            totals = [(x.score * x.get(boost, 1)).sum() for x in (found, best)]
            kept.append(f"{totals[0] / totals[1]:.1%}")
            missing += len(best) - len(found)
        click.echo(f"| {name} | {' | '.join(kept)} | {missing} |")


@main.command()
@click.argument("bundle", type=_PATH)
@click.argument("data", type=_PATH)
def audiences(bundle: Path, data: Path) -> None:
    """For each of the 100 best sellers, the buyers among the best 100 who never bought it."""
    events, _, truth, as_of = _read(data)
    campaign = events.item_id.value_counts()[:100].reset_index()[["item_id"]]
    options = {"histories": pd.concat([events, truth]), "as_of": as_of, "available": campaign}
    options |= {"top_users": 100, "exclude_seen": True}
    methods = dien_batch.backtest(bundle, **options)["methods"]
    plain = dien_batch.backtest(bundle, **options, without_activity=True)["methods"]["model"]
    hits = {name: method["hits"] for name, method in methods.items()}
    hits["model, --without-activity"] = plain["hits"]
    for days in (30, 90):
        weights = 0.5 ** ((as_of - events.timestamp) / pd.Timedelta(days=days))
        active = weights.groupby(events.user_id).sum().rank(ascending=False).rename("rank")
        pairs = campaign.merge(active.reset_index(), how="cross")
        pairs = pairs.merge(events[_PAIR].drop_duplicates(), how="left", indicator=True)
        result = dien_batch.backtest(bundle, **options, lists=pairs.query("_merge == 'left_only'"))
        hits[f"most active, halving every {days} days"] = result["methods"]["lists"]["hits"]
    click.echo(pd.Series(hits).to_string())


@main.command()
@click.argument("bundle", type=_PATH)
@click.argument("data", type=_PATH)
def together(bundle: Path, data: Path) -> None:
    """Given one item of a later basket, NDCG on its other items. Each basket counts once."""
    events, _, truth, as_of = _read(data)
    past, later = (each[["order_id", "item_id"]].drop_duplicates() for each in (events, truth))
    later = later.assign(others=later.groupby("order_id").item_id.transform("size") - 1)
    later = later.query("others > 0").set_index(["order_id", "item_id"], drop=False)
    as_related = {"item_id": "related_id"}
    pairs = past.merge(past.rename(columns=as_related)).value_counts(["item_id", "related_id"])
    recent = events.item_id[events.timestamp > as_of - pd.Timedelta(days=30)].value_counts()
    popular = recent[: _K + 1].reset_index().rename(columns=as_related)
    methods = {
        "`together`": _related(bundle, "together"),
        "counts of shared baskets": pairs.reset_index(),
        "`similar`": _related(bundle, "similar"),
        "most popular": pd.DataFrame({"item_id": later.item_id.unique()}).merge(
            popular, how="cross"
        ),
    }
    discounts, rows = 1 / np.log2(np.arange(_K) + 2), later.reset_index(drop=True)
    ideal = discounts.cumsum()[later.others.clip(upper=_K) - 1]
    click.echo(f"| | NDCG | `together` minus it | each item counting once |\n|{' --- |' * 4}")
    by_basket = {}
    for name, lists in methods.items():
        lists = lists.query("item_id != related_id").groupby("item_id").head(_K)
        lists = lists.assign(gain=discounts[lists.groupby("item_id").cumcount()])
        hits = rows.merge(lists).merge(rows.rename(columns=as_related))
        ndcg = (
            hits.groupby(["order_id", "item_id"]).gain.sum().reindex(later.index).fillna(0) / ideal
        )
        by_basket[name] = ndcg.groupby(level="order_id").mean()
        lead = by_basket["`together`"] - by_basket[name]
        margin = f"{lead.mean():+.4f} ±{1.96 * stats.sem(lead):.4f}"
        click.echo(f"| {name} | {by_basket[name].mean():.4f} | {margin} | {ndcg.mean():.4f} |")


@main.command()
@click.argument("bundle", type=_PATH)
@click.argument("items", type=_PATH)
def similar(bundle: Path, items: Path) -> None:
    """How often related items share a `category`, which the model must not have been given."""
    categories = pd.read_parquet(items).set_index("item_id").category
    for kind in ("similar", "together"):
        lists = _related(bundle, kind)
        is_same = lists.item_id.map(categories) == lists.related_id.map(categories)
        click.echo(f"{kind}: {is_same.mean():.1%}")
    click.echo(f"chance: {np.square(categories.value_counts(normalize=True)).sum():.1%}")


def _read(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, pd.Timestamp]:
    events, items, truth = (
        pd.read_parquet(data / f"{name}.parquet") for name in ("events", "items", "held_out")
    )
    return events, items, truth, truth.timestamp.min().floor("D")


def _related(bundle: Path, kind: str) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as work:
        dien_batch.related(bundle, Path(work, "lists"), kind=kind, top_k=_K)
        return pd.read_parquet(Path(work, "lists"))


if __name__ == "__main__":
    main()
