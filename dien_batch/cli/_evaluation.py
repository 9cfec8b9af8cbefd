"""`evaluate` and `backtest`: the commands that print metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import click

import dien_batch
from dien_batch._errors import printable
from dien_batch.cli._shared import (
    Command,
    column_option,
    json_option,
    model_option,
    show,
    show_json,
    with_flags,
)
from dien_batch.options import BACKTEST_FLAGS

_EXIT_WORSE, _EXIT_UNTRUSTED = 3, 4  # 1 is for bad input, and click uses 2 for bad flags
_NAME_WIDTH = 26
# The columns that follow the ranking metrics: each one's key, title and format.
_TOTALS = [
    ("hits", "hits", ","),
    ("value", "value", ",.1f"),
    ("coverage", "coverage", ".1%"),
    ("median_events", "events", ",.0f"),
]


@click.command(cls=Command)
@click.argument("scored", metavar="DIR")
@click.option(
    "-k",
    "--k",
    type=click.IntRange(min=1),
    default=10,
    show_default=True,
    help="Compute hit rate and NDCG over the top K items.",
)
@json_option
@click.option("--group-by", metavar="COLUMN", help="Rank per user and value of this column.")
@column_option
def evaluate(scored: str, as_json: bool, **flags: Any) -> None:
    """Show the metrics of a scored table that has labels."""
    metrics = dien_batch.evaluate(scored, **flags)
    if as_json:
        show_json(metrics)
        return
    for key, value in metrics.items():
        name = key.replace("_", " ").replace("auc", "AUC").replace("ndcg", "NDCG")
        form = "," if isinstance(value, int) else ".4f"
        show(f"  {name:<18}{'undefined' if value is None else format(value, form):>10}")


@click.command(cls=Command)
@model_option
@with_flags(*BACKTEST_FLAGS)
@json_option
def backtest(model: str, as_json: bool, **flags: Any) -> None:
    """Evaluate a model and simple baselines against what users did next.

    The exit status is 3 if --model is clearly worse than a baseline, --lists or --against, and 4 if
    the metrics cannot be trusted, as when the model was trained on the test period.
    """
    from dien_batch.evaluation import METHODS

    result = dien_batch.backtest(model, **flags)
    if as_json:
        show_json(result)
    elif flags["samples"] is None:
        _show_lists(result)
    else:
        _show_clicks(result)
    if flags["report"]:
        show(f"Wrote {flags['report']}.", err=True)
    if not result["trusted"]:
        reasons = printable(" ".join(result["warnings"]))
        click.secho(f"Failed: the verdict cannot be trusted. {reasons}", fg="red", err=True)
        raise click.exceptions.Exit(_EXIT_UNTRUSTED)
    if not result["passed"]:
        better = ", ".join(METHODS[name] for name in result["worse_than"])
        show(f"Failed: --model is worse than {better}.", err=True)
        raise click.exceptions.Exit(_EXIT_WORSE)


def _show_lists(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import METHODS, METRICS, describe_lists, describe_period, verdicts

    show(f"{describe_lists(result)}; ± is 95%.")
    show(describe_period(result["truth_period"]) + "\n")
    totals = [total for total in _TOTALS if total[0] in result["methods"].get("model", ())]
    titles = [f"{title:>15}" for title in METRICS.values()]
    titles += [f"{title:>10}" for _, title, _ in totals]
    show(f"  {'':<16}{''.join(titles)}")
    for name, method in result["methods"].items():
        cells = [_metric(method, key) for key in METRICS]
        cells += [f"{method[key] or 0:>10{form}}" for key, _, form in totals]
        show(f"  {METHODS[name]:<16}{''.join(cells)}")
    if not result["options"]["top_users"]:
        _show_user_segments(result)
    show("\n".join(["", *verdicts(result)]))


def _show_user_segments(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import METHODS, NEW_ITEMS

    show(
        "  The column events is how many events the median listed item had before the first "
        f"cut-off. For the items that users chose, it is {result['truth_median_events']:,.0f}."
    )
    if missing := result["methods"]["model"]["users_without_list"]:
        show(f"  {missing:,} lists are empty under the rules, and count as misses.")
    if unknown := 1 - result["share_with_history"]:
        show(f"  {unknown:.1%} of the active users had no history yet, and are not evaluated.")

    segments = {f"{span} events": x for span, x in result["by_history_length"].items()}
    segments |= {NEW_ITEMS[key]: x for key, x in result["new_items"].items() if x["users"]}
    titles = "".join(f"{METHODS[name]:>15}" for name in result["methods"])
    show(f"\n  {'NDCG':<22}{'users':>8}{titles}")
    for name, segment in segments.items():
        cells = "".join(f"{method['ndcg']:>15.4f}" for method in segment["methods"].values())
        show(f"  {name:<22}{segment['users']:>8,}{cells}")


def _show_clicks(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import CLICK_METRICS, METHODS, click_verdicts, describe_clicks

    widths = {key: max(len(title) + 2, 16) for key, title in CLICK_METRICS.items()}

    def show_table(title: str, lines: Iterable[tuple[str, int, Mapping[str, Any]]]) -> None:
        titles = "".join(f"{CLICK_METRICS[key]:>{width}}" for key, width in widths.items())
        show(f"\n  {title:<{_NAME_WIDTH}}{'rows':>10}{titles}")
        for name, rows, metrics in lines:
            cells = "".join(f"{_metric(metrics, key):>{width}}" for key, width in widths.items())
            show(f"  {printable(name):<{_NAME_WIDTH}.{_NAME_WIDTH}}{rows:>10,}{cells}")

    show("\n".join(describe_clicks(result)) + " ± is 95%.")
    show_table("", [(METHODS[name], result["rows"], x) for name, x in result["methods"].items()])
    segments = [("new items", result["new_items"]), ("new users", result["new_users"])]
    segments += [(f"label {name}", x) for name, x in result["labels"].items()]
    segments += [(f"{result['by_column']} {value}", x) for value, x in result["by"].items()]
    segments += result["by_time"].items()
    show_table(
        "the model", [(name, x["rows"], x["methods"]["model"]) for name, x in segments if x["rows"]]
    )

    importance = result["worth"]  # permutation importance
    show(f"\n  Shuffling an input, on {importance['rows']:,} rows, raises the log loss by:")
    for name, gains in importance["features"].items():
        mean, (low, high) = gains["log_loss"]["mean"], gains["log_loss"]["interval"]
        show(f"  {printable(name):<{_NAME_WIDTH}}{_with_margin(0 - mean, -high, -low)}")
    show("\n".join(["", *click_verdicts(result)]))


def _metric(metrics: Mapping[str, Any], key: str) -> str:
    return "" if metrics[key] is None else _with_margin(metrics[key], *metrics["intervals"][key])


def _with_margin(mean: float, low: float, high: float) -> str:
    margin = max(high - mean, mean - low)  # with a single user, the interval is unbounded
    return f"{mean:>8.4f} ±{margin:.3f}" if margin < 10 else f"{mean:>8.4f} ±    ?"
