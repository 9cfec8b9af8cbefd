"""The backtests' reports. Each is one HTML file that needs nothing else, and names no user.

Every chart draws all the methods in the same order, so each method keeps one color.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.ticker import MaxNLocator

from dien_batch.evaluation import _wording
from dien_batch.evaluation._comparison import COMPARED
from dien_batch.evaluation._metrics import calibration_curve
from dien_batch.evaluation._pages import as_svg, new_axes, render_page
from dien_batch.evaluation._wording import CLICK_METRICS, METHODS
from dien_batch.evaluation.clicks._data import LabelledRows
from dien_batch.evaluation.lists._data import ListData
from dien_batch.retrieval import Pairs, Query
from dien_batch.tables import Floats, Table, canonical_ids, positions_in_groups

_SHOWN_USERS, _SHOWN_ITEMS, _SHOWN_CHARACTERS = 5, 10, 70
_SHOWN_METHODS = "model", "against", "lists", "trending", "covisitation"
# A method has the same color in every chart. Methods that share a color are never in one report.
_COLORS = {
    "model": "tab:blue",
    "against": "tab:purple",
    "lists": "tab:brown",
    "active": "tab:gray",
    "popular": "tab:gray",
    "trending": "tab:olive",
    "affinity": "tab:cyan",
    "recent": "tab:green",
    "frequent": "tab:red",
    "covisitation": "tab:orange",
    "rates": "tab:orange",
}


def render_lists(
    result: Mapping[str, Any], data: ListData, lists: Mapping[str, Pairs], items: Table | None
) -> str:
    """`items` has the id and the text columns of --items, which describe the items shown."""
    charts, examples = [_ndcg_bars(result)], []
    if not result["options"]["top_users"]:
        charts.append(_hit_rate_by_list_length(data, lists, result["k"]))
        charts += [_ndcg_by_history_length(result), _popularity(data, lists)]
        examples = _examples(data, lists, items)
    values = {"result": result, "words": _wording, "charts": charts, "examples": examples}
    return render_page("dien_batch.evaluation.lists", **values)


def render_clicks(
    result: Mapping[str, Any], samples: LabelledRows, scores: Mapping[str, Floats]
) -> str:
    charts = [_calibration(samples, scores)]
    if len(result["by_time"]) > 1:
        charts += [_over_time(result, "calibration"), _over_time(result, "auc")]
    # A value of --by that only one user has could identify them.
    by = {value: part for value, part in result["by"].items() if part["users"] > 1}
    values = {"result": result, "words": _wording, "charts": charts, "by": by}
    return render_page("dien_batch.evaluation.clicks", **values, compared=COMPARED)


def _ndcg_bars(result: Mapping[str, Any]) -> str:
    axes = new_axes(f"NDCG at {result['k']}, with 95% intervals", "", "")
    for name, method in result["methods"].items():
        low, high = method["intervals"]["ndcg"]
        errors = [[method["ndcg"] - low], [high - method["ndcg"]]]
        axes.barh(METHODS[name], method["ndcg"], xerr=errors, color=_COLORS[name])
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(4))
    return as_svg(axes)


def _hit_rate_by_list_length(data: ListData, lists: Mapping[str, Pairs], k: int) -> str:
    axes = new_axes("Hit rate by length of list", "items shown", "")
    lengths = np.unique(np.linspace(1, k, min(k, 20)).round())
    for name, pairs in lists.items():
        hit = pairs.is_in(data.queries.targets)
        first_hit = np.full(len(data.queries), np.inf)
        np.minimum.at(first_hit, pairs.rows[hit], positions_in_groups(pairs.rows)[hit] + 1)
        rates = (first_hit[data.queries.sizes > 0] <= lengths[:, None]).mean(axis=1)
        axes.plot(lengths, rates, ".-", color=_COLORS[name])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    return as_svg(axes)


def _ndcg_by_history_length(result: Mapping[str, Any]) -> str:
    axes, parts = new_axes("NDCG by history length", "events", ""), result["by_history_length"]
    for name in result["methods"]:
        values = [part["methods"][name]["ndcg"] for part in parts.values()]
        axes.plot(list(parts), values, "o-", color=_COLORS[name])
    axes.set_ylim(bottom=0)
    return as_svg(axes)


def _popularity(data: ListData, lists: Mapping[str, Pairs]) -> str:
    axes = new_axes("How popular the items are", "an item's events, plus 1", "share at or below")
    shares, events = np.linspace(0, 1, 101), data.statistics.counts + 1
    for name, pairs in lists.items():
        if len(pairs.items):
            axes.plot(np.quantile(events[pairs.items], shares), shares, color=_COLORS[name])
    of_truth = np.quantile(events[data.queries.targets.items], shares)
    axes.plot(of_truth, shares, "k:", label="the truth")
    axes.set_xscale("log")
    axes.legend(frameon=False, loc="upper left")
    return as_svg(axes)


def _calibration(samples: LabelledRows, scores: Mapping[str, Floats]) -> str:
    axes = new_axes("Calibration, in tenths of the rows", "predicted", "observed")
    axes.axline((0, 0), slope=1, color="black", linestyle=":")
    for name, values in scores.items():
        predicted, observed, _ = calibration_curve(samples.labels, values, samples.weights)
        axes.plot(predicted, observed, ".-", color=_COLORS[name], label=METHODS[name])
    axes.legend(frameon=False)
    return as_svg(axes)


def _over_time(result: Mapping[str, Any], metric: str) -> str:
    axes, parts = new_axes(f"Over time: {CLICK_METRICS[metric]}", "", ""), result["by_time"]
    for name in result["methods"]:
        values = np.array([part["methods"][name][metric] for part in parts.values()], float)
        axes.plot(values, ".-", color=_COLORS[name])
    if metric == "calibration":
        axes.axhline(1, color="black", linestyle=":")
    starts = [start.replace(" ", "\n") for start in parts]
    axes.set_xticks([0, len(starts) - 1], [starts[0], starts[-1]])
    return as_svg(axes)


def _examples(
    data: ListData, lists: Mapping[str, Pairs], items: Table | None
) -> list[dict[str, Any]]:
    """A few users' histories and lists. They are chosen by history length, and not by hits."""
    queries, by_length = data.queries, np.argsort(data.lengths, kind="stable")
    by_length = by_length[queries.sizes[by_length] > 0]
    places = (np.arange(_SHOWN_USERS) + 0.5) / _SHOWN_USERS * len(by_length)
    rows = by_length[np.unique(places.astype(int))]
    query = Query(data.log.histories, queries.users[rows], queries.ends[rows])
    event_rows, _, events = query.latest_events(_SHOWN_ITEMS)
    columns = {
        "history, latest first": Pairs(rows[event_rows], events),
        "what they did next": queries.targets,
        **{METHODS[name]: lists[name] for name in _SHOWN_METHODS if name in lists},
    }
    shown = [each.where(np.isin(each.rows, rows)).first(_SHOWN_ITEMS) for each in columns.values()]
    texts = _item_texts(items, data.items.decode(Pairs.merge(shown).items))

    entries: dict[int, dict[str, list]] = {row: {title: [] for title in columns} for row in rows}
    for title, pairs in zip(columns, shown, strict=True):
        ids = data.items.decode(pairs.items).to_pylist()
        hits = pairs.is_in(queries.targets) & (columns[title] is not queries.targets)
        for row, item, is_hit in zip(pairs.rows, ids, hits, strict=True):
            entries[row][title].append((item.decode(errors="replace"), texts.get(item, ""), is_hit))
    return [{"events": data.lengths[row], "columns": entries[row]} for row in rows]


def _item_texts(source: Table | None, ids: pa.Array) -> dict[bytes, str]:
    texts = {}
    for table in source.batches() if source else ():
        own = canonical_ids(table.column(0), table.column_names[0])
        for row in pc.indices_nonzero(pc.is_in(own, ids)).to_pylist():
            values = (column[row].as_py() for column in table.columns[1:])
            texts[own[row].as_py()] = " · ".join(filter(None, values))[:_SHOWN_CHARACTERS]
    return texts
