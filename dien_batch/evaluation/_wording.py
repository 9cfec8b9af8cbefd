"""A backtest's result in words, for the terminal and for the reports."""

from collections.abc import Mapping
from typing import Any

METHODS = {
    "model": "model",
    "against": "--against",
    "lists": "--lists",
    "active": "most active",
    "popular": "most popular",
    "trending": "trending",
    "affinity": "affinity",
    "recent": "latest seen",
    "frequent": "most frequent",
    "covisitation": "co-visitation",
    "rates": "counted rates",
}
METRICS = {"hit_rate": "hit rate", "recall": "recall", "ndcg": "NDCG", "mrr": "MRR"}
CLICK_METRICS = {
    "auc": "AUC",
    "grouped_auc": "grouped AUC",
    "log_loss": "log loss",
    "calibration": "predicted / observed",
}
NEW_ITEMS = {"to_the_user": "items new to the user", "to_the_log": "items with no event"}
_VERBS = {"better": "beats", "worse": "LOSES TO", "unclear": "is not clearly apart from"}


def describe_period(period: Mapping[str, Any] | None) -> str:
    if period is None:
        return "The truth has no times."
    span, days = f"from {period['first']} to {period['last']}", period["days"]
    if days is None:
        return f"The truth runs {span}."
    length = f"{days:,.1f} days" if days >= 1 else f"{24 * days:.1f} hours"
    return f"The truth is {length} long, {span}."


def describe_lists(result: Mapping[str, Any]) -> str:
    k, items, top_users = result["k"], f"{result['items']:,} items", result["options"]["top_users"]
    is_sampled = k < top_users if top_users else result["share_of_users_judged"] < 1
    users = f"{'a sample of ' if is_sampled else ''}{result['users']:,} users"
    every, when = result["scored_every"], ""
    if every and result["cut_offs"] > 1:
        when = f", at {result['cut_offs']:,} cut-offs {every / 3600:g} hours apart"
    if top_users:
        return f"Audiences of {k:,} from {users}, for {items}{when}"
    when = ", before each of their events" if every == 0 else when
    return f"Lists of {k} from {items}, for {users}{when}"


def describe_clicks(result: Mapping[str, Any]) -> list[str]:
    is_sampled, every = result["users"] < result["users_with_truth"], result["scored_every"]
    users = f"{'a sample of ' if is_sampled else ''}{result['users']:,} users"
    if every is None:
        seen = "Times were ignored."
    elif every:
        length = "" if result["truth_period"]["days"] is None else f"{every / 3600:g}-hour "
        seen = f"Each row saw what a job at the start of its {length}period saw."
    else:
        seen = "Each row saw its user's events up to its own time."
    if result["negative_rate"] < 1:
        seen += f" Each negative stands for {1 / result['negative_rate']:g}."
    return [
        f"{result['rows']:,} impressions of {users}, {result['positives']:,} of them positive.",
        describe_period(result["truth_period"]),
        f"{seen} Grouped AUC is within each {result['group_by'] or 'user'}.",
    ]


def verdicts(result: Mapping[str, Any]) -> list[str]:
    """For lists, a sentence that compares the model with each other method."""
    sentences = []
    on_new = result["new_items"]["to_the_user"]["ndcg_differences"] if "new_items" in result else {}
    for name, gain in result["ndcg_differences"].items():
        verdict, new = f"The model {_compared(name, gain)}: NDCG {_amount(gain)}.", on_new.get(name)
        if gain["model"] == "better" and new and new["mean"] < 0:
            verdict = (
                f"The model leads {METHODS[name]} only through items that users already had: NDCG "
                f"{_amount(gain)}. On {NEW_ITEMS['to_the_user']}, it {_compared(name, new)}: "
                f"{_amount(new)}."
            )
        if value := result.get("value_differences", {}).get(name):
            verdict += f" By value, it {_compared(name, value)}: {_amount(value, digits=1)}."
        sentences.append(verdict)
    for name, other in result.get("same_as", {}).items():
        sentences.append(f"{METHODS[name].capitalize()} gives the lists of {METHODS[other]}.")
    return sentences


def click_verdicts(figures: Mapping[str, Any]) -> list[str]:
    """From `compare_clicks`, a sentence for each other method and each metric."""
    return [
        f"The model {_compared(name, gain)}: {CLICK_METRICS[key]} {_amount(gain)}."
        for name, gains in figures["differences"].items()
        for key, gain in gains.items()
    ]


def _compared(method: str, gain: Mapping[str, Any]) -> str:
    return f"{_VERBS[gain['model']]} {METHODS[method]}"


def _amount(gain: Mapping[str, Any], digits: int = 4) -> str:
    """A result of `difference`, as "+0.0313 (+0.0216 to +0.0411)"."""
    low, high = gain["interval"]
    return f"{gain['mean']:+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"
