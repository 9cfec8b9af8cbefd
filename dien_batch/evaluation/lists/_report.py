"""A backtest for people: one HTML file that needs nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.ticker import MaxNLocator

from dien_batch._config import Columns
from dien_batch.evaluation._pages import as_svg, new_axes, render_page
from dien_batch.evaluation._period import describe_period
from dien_batch.evaluation._wording import COLORS, METHODS
from dien_batch.evaluation.lists._comparison import METRICS, NEW_ITEMS, verdicts
from dien_batch.evaluation.lists._trial import Trial
from dien_batch.retrieval import Pairs, Query
from dien_batch.tables import (
    Indices,
    Table,
    canonical_ids,
    is_text,
    plain_type,
    positions_in_groups,
    require_column,
)

_SHOWN_USERS, _SHOWN_ITEMS, _SHOWN_CHARACTERS = 5, 10, 70


@dataclass(frozen=True)
class ItemNames:
    """Words for the items that the report shows, from the text columns of an item table."""

    source: Table | None
    """The id, then the text columns."""

    @classmethod
    def open(cls, source: Table | None, columns: Columns) -> "ItemNames":
        if source is None:
            return cls(None)
        key = require_column(source.schema, columns.item_id, "item_id", source.role)
        texts = [field.name for field in source.schema if is_text(plain_type(field.type))]
        return cls(source.select([key, *texts]))

    def look_up(self, ids: pa.Array) -> dict[bytes, str]:
        names = {}
        for table in self.source.batches() if self.source else ():
            own = canonical_ids(table.column(0), table.column_names[0])
            for row in np.flatnonzero(pc.is_in(own, ids).to_numpy(zero_copy_only=False)).tolist():
                texts = (column[row].as_py() for column in table.columns[1:])
                names[own[row].as_py()] = " · ".join(filter(None, texts))[:_SHOWN_CHARACTERS]
        return names


def render_backtest(
    result: Mapping[str, Any], data: Trial, lists: Mapping[str, Pairs], names: ItemNames
) -> str:
    charts, examples = [_ndcg_bars(result)], []
    if not result["options"]["top_users"]:
        charts += [
            _hits_by_list_length(data, lists, result["k"]),
            _ndcg_by_history_length(result),
            _popularity(data, lists),
        ]
        examples = _examples(data, lists, names)
    return render_page(
        "dien_batch.evaluation.lists",
        result=result,
        verdicts=verdicts(result),
        summary=describe_lists(result),
        period=describe_period(result["truth_period"]),
        names=METHODS,
        metrics=METRICS,
        new_items=NEW_ITEMS,
        charts=charts,
        examples=examples,
    )


def describe_lists(result: Mapping[str, Any]) -> str:
    k, items, top_users = result["k"], f"{result['items']:,} items", result["options"]["top_users"]
    users, every = f"{result['users']:,} users", result["scored_every"]
    when = ""
    if every and result["cut_offs"] > 1:
        when = f", at {result['cut_offs']:,} cut-offs {every / 3600:g} hours apart"
    if top_users:
        return (
            f"Audiences of {k:,} from {'a sample of ' * (k < top_users)}{users}, for {items}{when}"
        )
    users = "a sample of " * (result["share_of_users_judged"] < 1) + users
    when = ", before each of their events" if every == 0 else when
    return f"Lists of {k} from {items}, for {users}{when}"


def _ndcg_bars(result: Mapping[str, Any]) -> str:
    axes = new_axes(f"NDCG at {result['k']}, with 95% intervals", "", "")
    for name, method in result["methods"].items():
        low, high = method["intervals"]["ndcg"]
        errors = [[method["ndcg"] - low], [high - method["ndcg"]]]
        axes.barh(METHODS[name], method["ndcg"], xerr=errors, color=COLORS[name])
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(4))
    return as_svg(axes)


def _hits_by_list_length(data: Trial, lists: Mapping[str, Pairs], k: int) -> str:
    axes = new_axes("Hit rate by length of list", "items shown", "")
    lengths = np.unique(np.linspace(1, k, min(k, 20)).round())
    for name, pairs in lists.items():
        hit = pairs.is_in(data.queries.targets)
        first_hit = np.full(len(data.queries), np.inf)
        np.minimum.at(first_hit, pairs.rows[hit], positions_in_groups(pairs.rows)[hit] + 1)
        rates = (first_hit[data.queries.sizes > 0] <= lengths[:, None]).mean(axis=1)
        axes.plot(lengths, rates, ".-", color=COLORS[name])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    return as_svg(axes)


def _ndcg_by_history_length(result: Mapping[str, Any]) -> str:
    axes, parts = new_axes("NDCG by history length", "events", ""), result["by_history_length"]
    for name in result["methods"]:
        values = [part["methods"][name]["ndcg"] for part in parts.values()]
        axes.plot(list(parts), values, "o-", color=COLORS[name])
    axes.set_ylim(bottom=0)
    return as_svg(axes)


def _popularity(data: Trial, lists: Mapping[str, Pairs]) -> str:
    axes = new_axes("How popular the items are", "an item's events, plus 1", "share at or below")
    shares = np.linspace(0, 1, 101)

    def quantiles(pairs: Pairs) -> np.ndarray:
        return np.quantile(data.statistics.counts[pairs.items] + 1, shares)

    for name, pairs in lists.items():
        if len(pairs.items):
            axes.plot(quantiles(pairs), shares, color=COLORS[name])
    axes.plot(quantiles(data.queries.targets), shares, "k:", label="the truth")
    axes.set_xscale("log")
    axes.legend(frameon=False, loc="upper left")
    return as_svg(axes)


def _examples(data: Trial, lists: Mapping[str, Pairs], names: ItemNames) -> list[dict[str, Any]]:
    """Users from short histories to long ones. Whether the model did well plays no part.

    A report is passed around, so it does not say who they are.
    """
    by_length = np.argsort(data.lengths, kind="stable")
    by_length = by_length[data.queries.sizes[by_length] > 0]
    places = (np.arange(_SHOWN_USERS) + 0.5) / _SHOWN_USERS * len(by_length)
    rows = by_length[np.unique(places.astype(int))[: len(by_length)]]
    query = Query(data.log.histories, data.queries.users[rows], data.queries.ends[rows])
    event_rows, _, events = query.latest_events(_SHOWN_ITEMS)
    columns = {
        "history, latest first": Pairs(rows[event_rows], events),
        "what they did next": data.queries.targets,
    }
    shown_methods = [
        name for name in ("model", "against", "lists", "trending", "covisitation") if name in lists
    ]
    columns |= {METHODS[name]: lists[name] for name in shown_methods}

    def own(pairs: Pairs, row: int) -> Indices:
        return pairs.items[pairs.rows == row]

    shown = [own(pairs, row)[:_SHOWN_ITEMS] for pairs in columns.values() for row in rows]
    words = names.look_up(data.items.decode(np.concatenate([np.empty(0, np.int64), *shown])))

    def entries(pairs: Pairs, row: int) -> list[dict[str, Any]]:
        items = own(pairs, row)[:_SHOWN_ITEMS]
        ids = data.items.decode(items).to_pylist()
        hits = np.isin(items, own(data.queries.targets, row))
        return [
            {"id": item.decode(errors="replace"), "words": words.get(item, ""), "hit": hit}
            for item, hit in zip(ids, hits & (pairs is not data.queries.targets), strict=True)
        ]

    return [
        {
            "events": int(data.lengths[row]),
            "columns": {title: entries(pairs, row) for title, pairs in columns.items()},
        }
        for row in rows
    ]
