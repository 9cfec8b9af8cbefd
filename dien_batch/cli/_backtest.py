"""`backtest`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

import dien_batch
from dien_batch._errors import printable
from dien_batch.cli._shared import Command, with_flags
from dien_batch.options import BACKTEST_FLAGS

_WORSE, _UNTRUSTED = 3, 4  # 1 is for a fault in the input, and click has 2 for one in the flags
_TITLE = 26
_TOTALS = {
    "hits": ("hits", ","),
    "value": ("value", ",.1f"),
    "coverage": ("coverage", ".1%"),
    "median_events": ("events", ",.0f"),
}


@click.command(cls=Command)
@click.option(
    "--model",
    required=True,
    metavar="BUNDLE",
    help="Use this bundle, which `dien-batch export` wrote.",
)
@with_flags(*BACKTEST_FLAGS)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def backtest(model: str, as_json: bool, **arguments: Any) -> None:
    """Evaluate a model and simple baselines against what users did next.

    The exit status is 3 if --model is clearly worse than a baseline, --lists or --against, and 4 if
    the metrics cannot be trusted, as when the model was trained on the test period.
    """
    result = dien_batch.backtest(model, **arguments)
    if as_json:
        click.echo(json.dumps(result, indent=2))
    elif arguments["samples"] is None:
        _show_lists(result)
    else:
        _show_clicks(result)
    if arguments["report"]:
        click.echo(f"Wrote {arguments['report']}.", err=True)
    if not result["trusted"]:
        reasons = printable(" ".join(result["warnings"]))
        click.secho(f"Failed: the verdict cannot be trusted. {reasons}", fg="red", err=True)
        raise click.exceptions.Exit(_UNTRUSTED)
    if not result["passed"]:
        from dien_batch.evaluation import METHODS

        better = ", ".join(METHODS[name] for name in result["worse_than"])
        click.echo(f"Failed: --model is worse than {better}.", err=True)
        raise click.exceptions.Exit(_WORSE)


def _show_lists(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import METHODS, METRICS, describe_lists, describe_period, verdicts

    click.echo(f"{describe_lists(result)}; ± is 95%.")
    click.echo(describe_period(result["truth_period"]) + "\n")
    totals = {key: x for key, x in _TOTALS.items() if key in result["methods"].get("model", ())}
    titles = "".join(f"{title:>15}" for title in METRICS.values())
    click.echo(f"  {'':<16}{titles}{''.join(f'{title:>10}' for title, _ in totals.values())}")
    for name, method in result["methods"].items():
        cells = [_with_margin(method[key], *method["intervals"][key]) for key in METRICS]
        cells += [f"{method[key] or 0:>10{form}}" for key, (_, form) in totals.items()]
        click.echo(f"  {METHODS[name]:<16}{''.join(cells)}")
    if not result["options"]["top_users"]:
        _show_parts(result)
    click.echo("\n" + "\n".join(verdicts(result)))


def _show_parts(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import METHODS, NEW_ITEMS

    click.echo(
        "  Events are the median listed item's, before the first cut-off. "
        f"The median item that users took has {result['truth_median_events']:,.0f}."
    )
    if missing := result["methods"]["model"]["users_without_list"]:
        click.echo(f"  {missing:,} lists are empty under the rules, and count as misses.")
    if unknown := 1 - result["share_with_history"]:
        click.echo(f"  {unknown:.1%} of those who came had no history yet, and are not judged.")

    parts = {f"{span} events": part for span, part in result["by_history_length"].items()}
    parts |= {NEW_ITEMS[key]: part for key, part in result["new_items"].items() if part["users"]}
    titles = "".join(f"{METHODS[name]:>15}" for name in result["methods"])
    click.echo(f"\n  {'NDCG':<22}{'users':>8}{titles}")
    for title, part in parts.items():
        cells = "".join(f"{method['ndcg']:>15.4f}" for method in part["methods"].values())
        click.echo(f"  {title:<22}{part['users']:>8,}{cells}")


def _show_clicks(result: Mapping[str, Any]) -> None:
    from dien_batch.evaluation import CLICK_METRICS, METHODS, click_verdicts, describe_clicks

    def show_table(title: str, lines: Iterable[tuple[str, int, Mapping[str, Any]]]) -> None:
        titles = "".join(f"{name:>{_width(name)}}" for name in CLICK_METRICS.values())
        click.echo(f"\n  {title:<{_TITLE}}{'rows':>10}{titles}")
        for name, rows, figures in lines:
            cells = "".join(
                f"{_figure(figures, key):>{_width(name)}}" for key, name in CLICK_METRICS.items()
            )
            click.echo(f"  {printable(name):<{_TITLE}.{_TITLE}}{rows:>10,}{cells}")

    click.echo("\n".join(map(printable, describe_clicks(result))) + " ± is 95%.")
    show_table("", [(METHODS[name], result["rows"], x) for name, x in result["methods"].items()])
    parts = [("new items", result["new_items"]), ("new users", result["new_users"])]
    parts += [(f"label {name}", part) for name, part in result["labels"].items()]
    parts += [(f"{result['by_column']} {value}", part) for value, part in result["by"].items()]
    parts += result["by_time"].items()
    show_table(
        "the model", [(name, x["rows"], x["methods"]["model"]) for name, x in parts if x["rows"]]
    )

    worth = result["worth"]
    click.echo(f"\n  Shuffling an input, on {worth['rows']:,} rows, raises the log loss by:")
    for name, gains in worth["features"].items():
        mean, (low, high) = gains["log_loss"]["mean"], gains["log_loss"]["interval"]
        click.echo(f"  {printable(name):<{_TITLE}}{_with_margin(0 - mean, -high, -low)}")
    click.echo("\n".join(["", *click_verdicts(result)]))


def _width(title: str) -> int:
    return max(len(title) + 2, 16)


def _figure(figures: Mapping[str, Any], key: str) -> str:
    return "" if figures[key] is None else _with_margin(figures[key], *figures["intervals"][key])


def _with_margin(mean: float, low: float, high: float) -> str:
    margin = max(high - mean, mean - low)  # a single user leaves it without bounds
    return f"{mean:>8.4f} ±{margin:.3f}" if margin < 10 else f"{mean:>8.4f} ±    ?"
