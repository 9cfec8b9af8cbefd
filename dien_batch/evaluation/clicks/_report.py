"""A backtest of clicks for people: one HTML file that needs nothing else."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dien_batch.evaluation._metrics import calibration_curve
from dien_batch.evaluation._pages import as_svg, new_axes, render_page
from dien_batch.evaluation._period import describe_period
from dien_batch.evaluation._wording import COLORS, METHODS
from dien_batch.evaluation.clicks._figures import CLICK_METRICS, COMPARED, click_verdicts
from dien_batch.evaluation.clicks._impressions import LabelledRows
from dien_batch.tables import Floats


def describe_clicks(result: Mapping[str, Any]) -> list[str]:
    """Sentences on what was judged, and how."""
    users, every = f"{result['users']:,} users", result["scored_every"]
    if result["users"] < result["users_with_truth"]:
        users = f"a sample of {users}"
    if every is None:
        seen = "Times were ignored."
    elif every:
        period = (
            f"{every / 3600:g}-hour period"
            if result["truth_period"]["days"] is not None
            else "period"
        )
        seen = f"Each row saw what a job at the start of its {period} saw."
    else:
        seen = "Each row saw its user's events up to its own time."
    if result["negative_rate"] < 1:
        seen += f" Each negative stands for {1 / result['negative_rate']:g}."
    return [
        f"{result['rows']:,} impressions of {users}, {result['positives']:,} of them positive.",
        describe_period(result["truth_period"]),
        f"{seen} Grouped AUC is within each {result['group_by'] or 'user'}.",
    ]


def render_clicks(
    result: Mapping[str, Any], shown: LabelledRows, scores: Mapping[str, Floats]
) -> str:
    over_time = ("calibration", "auc") if len(result["by_time"]) > 1 else ()
    return render_page(
        "dien_batch.evaluation.clicks",
        result=result,
        verdicts=click_verdicts(result),
        description=describe_clicks(result),
        names=METHODS,
        metrics=CLICK_METRICS,
        compared=COMPARED,
        # A report is passed around, and a value that one user alone has may name them.
        by={value: part for value, part in result["by"].items() if part["users"] > 1},
        charts=[_calibration(shown, scores), *(_over_time(result, key) for key in over_time)],
    )


def _calibration(shown: LabelledRows, scores: Mapping[str, Floats]) -> str:
    axes = new_axes("Calibration, in tenths of the rows", "predicted", "observed")
    axes.axline((0, 0), slope=1, color="black", linestyle=":")
    for name, values in scores.items():
        predicted, observed, _ = calibration_curve(shown.labels, values, shown.weights)
        axes.plot(predicted, observed, ".-", color=COLORS[name], label=METHODS[name])
    axes.legend(frameon=False)
    return as_svg(axes)


def _over_time(result: Mapping[str, Any], metric: str) -> str:
    axes, parts = new_axes(f"Over time: {CLICK_METRICS[metric]}", "", ""), result["by_time"]
    for name in result["methods"]:
        values = np.array([part["methods"][name][metric] for part in parts.values()], float)
        axes.plot(values, ".-", color=COLORS[name])
    if metric == "calibration":
        axes.axhline(1, color="black", linestyle=":")
    starts = list(parts)
    axes.set_xticks([0, len(starts) - 1], [x.replace(" ", "\n") for x in (starts[0], starts[-1])])
    return as_svg(axes)
