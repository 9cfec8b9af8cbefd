"""Score one user's candidates with a bundle, using only onnxruntime, numpy and pyarrow.

python export/score_bundle.py BUNDLE --history a b c --candidates d e --feature country=FR
python export/score_bundle.py BUNDLE --history a b --times 60 90 --event action=view,buy ...

export/README.md describes the files and the graph's inputs. This script defines the signals. It
shares no code with dien-batch, so the tests also use it as an independent check of the job.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when onnxruntime is imported

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

Manifest = Mapping[str, Any]
Signals = dict[str, list[Any]]
"""Each signal's columns, by name. A column has a value for each candidate, or one for all."""

# A manifest of format 2 does not name its signals. Its graph takes those of these that apply.
SIGNALS_OF_FORMAT_2 = (
    *("covisitation", "transition", "seen", "times_seen", "age", "is_latest", "history_length"),
    *("time_since_seen", "recency", "has_moment", "wait", "seen_as"),
)


@dataclass
class History:
    """One user's events before the as-of time, oldest first. Give tied events in their order."""

    items: Sequence[str]
    times: Sequence[float] = ()
    """In seconds, or as in training if the manifest's `seconds_per_unit` is null."""
    features: Mapping[str, Sequence[str]] = field(default_factory=dict)
    as_of: float | None = None

    @property
    def as_of_or_latest(self) -> float:
        return max(self.times, default=-np.inf) if self.as_of is None else self.as_of


def score(
    bundle: Path,
    history: History,
    candidates: Sequence[str],
    features: Mapping[str, str],
    output: str = "scores",
) -> np.ndarray:
    """`features` has the profile and the context, by column name. An empty value is missing."""
    manifest = json.loads((bundle / "manifest.json").read_text(encoding="utf-8"))
    if manifest["format_version"] > 4:
        raise SystemExit("This example reads bundles up to format version 4.")
    require_names(features, [*manifest["profile_fields"], *manifest["context_fields"]], "--feature")
    if history.items:
        fields, recipe = manifest.get("event_fields", []), manifest.get("recipe", {})
        # A column that tells dislikes apart may be given, even if the network does not read it.
        weighted = history.features.keys() & recipe.get("target_weights", {}).keys()
        require_names(history.features, [*fields, *({"name": x} for x in weighted)], "--event")
    if history.times and len(history.times) != len(history.items):
        raise SystemExit("Give one of --times for each item of --history.")
    if history.times and history.as_of is not None and history.as_of <= max(history.times):
        raise SystemExit("--as-of must be after every event. Leave the later events out.")

    if manifest.get("usual_wait") is not None and history.times and history.as_of is None:
        # Without an as-of time, some older bundles take the counters' watermark. If the user has a
        # later event, they take the usual wait after that event.
        watermark = watermark_of(open_counters(bundle))
        later = history.times[-1] + manifest["usual_wait"]
        history = replace(history, as_of=watermark if history.times[-1] < watermark else later)
    steps = encode_steps(bundle, manifest, history)
    length = min(len(history.items), manifest["max_history"])
    inputs = {
        # An empty history is one step of padding, with length 0.
        name: (values[-length:] if length else np.zeros((1, *values.shape[1:]), np.int64))[None]
        for name, values in steps.items()
    }
    inputs["lengths"] = np.array([length], np.int64)
    inputs["candidates"] = look_up(bundle / "items.parquet", candidates)[None]
    for group, shape in [("profile", (1, 1)), ("context", (1, len(candidates), 1))]:
        codes = [
            code
            for number, spec in enumerate(manifest[f"{group}_fields"])
            for code in encode_slots(
                spec, bundle / f"{group}-{number}.parquet", features[spec["name"]]
            )
        ]
        if codes:
            inputs[group] = np.tile(np.array(codes, np.int64), shape)
    if "signals" in manifest["inputs"]:
        count = click_signals if manifest.get("task") == "click" else next_item_signals
        signals = count(bundle, manifest, history, steps, candidates)
        names = manifest.get("signals") or [x for x in SIGNALS_OF_FORMAT_2 if x in signals]
        columns = [column for name in names for column in signals[name]]
        inputs["signals"] = np.column_stack(np.broadcast_arrays(*columns)).astype(np.float32)[None]

    # ONNX Runtime refuses external data that is a symbolic link, as DVC or a cache may make it.
    options, files = onnxruntime.SessionOptions(), sorted(bundle.glob("embedding-*.npy"))
    if tables := [np.memmap(file, np.uint8, "r") for file in files]:
        options.add_external_initializers_from_files_in_memory(
            [file.name for file in files], tables, list(map(len, tables))
        )
    graph = (bundle / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return session.run([output if output in manifest["outputs"] else "scores"], inputs)[0][0]


def require_names(given: Mapping[str, Any], fields: Sequence[Manifest], flag: str) -> None:
    if set(given) != (names := {spec["name"] for spec in fields}):
        raise SystemExit(f"The model takes {flag} for {sorted(names)}, and not {sorted(given)}.")


def encode_steps(bundle: Path, manifest: Manifest, history: History) -> dict[str, np.ndarray]:
    """The inputs that have a value for each step, over the whole history."""
    steps = {"history": look_up(bundle / "items.parquet", history.items)}
    missing = [None] * len(history.items)
    events = [
        encode(
            spec, bundle / f"event-{number}.parquet", history.features.get(spec["name"], missing)
        )
        for number, spec in enumerate(manifest.get("event_fields", []))
    ]
    if events:
        steps["events"] = np.column_stack(events)
    if timing := manifest.get("timing"):
        times, edges = np.array(history.times or missing, float), timing["edges"]
        steps["gaps"] = buckets(np.diff(times, prepend=np.nan), edges)
        if history.as_of is None:
            ages = buckets(times[-1:] - times, edges)
            steps["ages"] = np.where(ages == 0, 0, ages + len(edges) + 1)
        else:
            steps["ages"] = buckets(history.as_of - times, edges)
    return steps


def next_item_signals(
    bundle: Path,
    manifest: Manifest,
    history: History,
    steps: Mapping[str, np.ndarray],
    ids: Sequence[str],
) -> Signals:
    """Every signal that the bundle has the files for. The manifest says which its graph takes.

    Here and in the functions that it calls, events are ordered newest first. An event's *age* is
    the number of the user's baskets after its own. An unknown item has index 0 and matches nothing.
    """
    candidates, events = item_indices(bundle, ids), item_indices(bundle, history.items)[::-1]
    ages = np.arange(len(events))
    if manifest.get("basket_size", 1) > 1 and history.times:
        ages = np.unique(-np.array(history.times[::-1]), return_inverse=True)[1]
    same = (candidates[:, None] == events) & (events != 0)
    # The signals of related items read only the positives among the latest 1,000 events.
    is_read = (np.arange(len(events)) < 1000) & positives(manifest, history)[::-1]

    signals = popularity_signals(bundle, candidates)
    signals |= similarity_signals(bundle, candidates, events, ages, is_read)
    signals |= repeat_signals(bundle, manifest, history, steps, same, ages)
    if manifest.get("timing"):
        signals |= time_signals(manifest, history, same)
    if (bundle / "counters.arrow").is_file():
        known = [item if index else None for item, index in zip(ids, candidates, strict=True)]
        signals |= trend_signals(bundle, known, history.as_of_or_latest)
    return signals


def popularity_signals(bundle: Path, candidates: np.ndarray) -> Signals:
    """What `popularity.parquet` says about each candidate."""
    items, signals = pq.read_table(bundle / "popularity.parquet"), {}
    for name, column in [("popularity", "count"), ("recent_popularity", "recent_count")]:
        smoothed = items[column].to_numpy().astype(float) + 1
        signals[name] = [np.log(smoothed / smoothed.sum())[candidates]]
    for name in {"is_trained", "is_described", "repeat_lift"} & set(items.column_names):
        signals[name] = [items[name].to_numpy()[candidates]]
    return signals


def similarity_signals(
    bundle: Path, candidates: np.ndarray, events: np.ndarray, ages: np.ndarray, is_read: np.ndarray
) -> Signals:
    """How related each candidate is to the items of those `events` for which `is_read` is true."""
    item_count = pq.read_metadata(bundle / "popularity.parquet").num_rows
    basket_sizes = np.bincount(ages)[ages]

    def related(name: str, baskets: int, decay: float) -> tuple[np.ndarray, np.ndarray]:
        """[items]: the sum of the file's weights from the user's items, and from all items.

        Each event of the latest `baskets` counts as decay^age / sqrt(the size of its basket).
        """
        pairs = pq.read_table(bundle / f"{name}.parquet")
        sources, targets, weights = (column.to_numpy() for column in pairs.columns)
        shares = is_read * (ages < baskets) * decay**ages / basket_sizes**0.5
        own = np.bincount(events, shares, item_count)[sources] * weights
        return np.bincount(targets, own, item_count), np.bincount(targets, weights, item_count)

    weights = is_read * (ages < 100) * 0.9**ages
    signals: Signals = {
        "covisitation": [np.log1p(100 * related("covisitation", 16, 0.6)[0][candidates])],
        "transition": [np.log1p(100 * related("transitions", 4, 0.3)[0][candidates])],
        "favorites": [
            np.log1p(100 * shared @ weights / (weights.sum() or 1))
            for shared in shared_values(bundle, candidates, events)
        ],
    }
    if (bundle / "cooccurrence.parquet").is_file():
        own, overall = related("cooccurrence", 30, 0.95)
        ratio = (own / (own.sum() or 1) + 0.001) / (overall / (overall.sum() or 1) + 0.001)
        columns = np.log1p(1000 * own), np.log(ratio) * own.any() * (np.arange(len(own)) > 0)
        signals["cooccurrence"] = [column[candidates] for column in columns]
    if (bundle / "tastes.parquet").is_file():  # only in older bundles
        cosines = related("tastes", 50, 0.9)[0]
        signals["taste"] = [np.log1p(30 * cosines[candidates] / (cosines.max() or 1))]
    return signals


def repeat_signals(
    bundle: Path,
    manifest: Manifest,
    history: History,
    steps: Mapping[str, np.ndarray],
    same: np.ndarray,
    ages: np.ndarray,
) -> Signals:
    """From the user's own events with each candidate, which `same` [candidates, events] marks.

    A candidate's *repeats* are the latest 32 of those events.
    """
    seen, ranks = same.any(axis=1), same.cumsum(axis=1)
    repeats, latest_age = same & (ranks <= 32), (same & (ranks == 1)) @ ages
    baskets, events = len(set(ages)), len(ages)
    since = (repeats * (ages + 1)).max(axis=1, initial=0)
    frequency = [repeats @ decay**ages for decay in (0.5, 0.8, 0.95)]
    frequency += [same.sum(axis=1) / (baskets + 1), repeats.sum(axis=1) / (since + 1)]
    seen_as = []  # the repeats with each value of each event field that has at most 16 values
    for number, spec in enumerate(manifest.get("event_fields", [])):
        values = pq.read_metadata(bundle / f"event-{number}.parquet").num_rows
        values = len(spec["edges"]) + 1 if spec["kind"] == "number" else values
        for value in range(1, values + 1) if values <= 16 else ():
            matching = repeats & (steps["events"][::-1, number] == value)
            seen_as.append(np.log1p(matching.sum(axis=1)))
    return {
        "seen": [seen],
        "times_seen": [np.log1p(same.sum(axis=1))],
        "age": [np.log1p(latest_age)],
        "is_latest": [seen & (latest_age == 0)],
        "history_length": [np.log1p(min(events, manifest["max_history"]))],
        "frequency": list(np.log1p(frequency)),
        "seen_as": seen_as,
        # Only in older bundles:
        "habits": [*np.log1p([baskets, events]), (events - len(set(history.items))) / (events + 1)],
    }


def positives(manifest: Manifest, history: History) -> np.ndarray:
    """[events]: false for those with a target weight of 0, such as dislikes."""
    is_positive = np.ones(len(history.items), bool)
    for name, weights in manifest.get("recipe", {}).get("target_weights", {}).items():
        unwanted = [stored_text(value) for value, weight in weights.items() if weight == 0]
        if name in history.features:
            is_positive &= ~np.isin(
                [stored_text(value) for value in history.features[name]], unwanted
            )
    return is_positive


def shared_values(bundle: Path, candidates: np.ndarray, events: np.ndarray) -> list[np.ndarray]:
    """For each item feature, [candidates, events]: how many of its values the two items share."""
    counts = []
    for number in range(len(list(bundle.glob("item-features-*.npy")))):
        codes = np.load(bundle / f"item-features-{number}.npy")
        theirs = codes[candidates][:, None, :, None]
        counts.append(((theirs == codes[events][:, None]) & (theirs != 0)).sum(axis=(2, 3)))
    return counts


def time_signals(manifest: Manifest, history: History, same: np.ndarray) -> Signals:
    """How long ago the user had each candidate, in units of the manifest's `typical_gap`.

    The *wait* is the time from the latest event to the as-of time, or 0. An event's *lapse* is the
    wait plus the time from it to the latest event. Without times, the lapse is the number of
    later events.
    """
    typical_gap, times = manifest["timing"]["typical_gap"], np.array(history.times[::-1])
    lapses, wait, has_as_of = np.arange(len(history.items), dtype=float), 0.0, False
    if history.times:
        lapses = (times[0] - times) / typical_gap
        if history.as_of is not None:
            wait, has_as_of = (history.as_of - times[0]) / typical_gap, True
    lapses, ranks = lapses + wait, same.cumsum(axis=1)
    repeats, latest = same & (ranks <= 32), (same & (ranks == 1)) @ lapses
    earliest = (repeats * lapses).max(axis=1, initial=0)
    mean_interval = (earliest - latest) / (repeats.sum(axis=1) - 1).clip(min=1)
    signals: Signals = {
        "time_since_seen": [np.log1p(latest)],
        "recency": [np.log(np.where(same.any(axis=1), repeats @ (1 + lapses) ** -0.7, 1))],
        "has_moment": [has_as_of],
        "wait": [np.log1p(wait)],
        # Only in older bundles:
        "overdue": [
            mean_interval > 0,
            (mean_interval > 0) * (np.log1p(latest) - np.log1p(mean_interval)),
        ],
    }
    if recipe := manifest.get("recipe"):
        days = times // recipe["day"] if history.times else np.arange(len(lapses))
        is_counted = np.zeros_like(same)
        for row, own in enumerate(same & (ranks <= 200)):  # the latest event of each day
            is_counted[row, np.flatnonzero(own)[np.unique(days[own], return_index=True)[1]]] = True
        signals["own_counts"] = [
            np.log1p(10 * (is_counted @ 0.5 ** (lapses * typical_gap / half_life)))
            for half_life in recipe["half_lives"][-3:]
        ]
    return signals


def trend_signals(bundle: Path, ids: Sequence[str | None], as_of: float) -> Signals:
    """What a next-item model reads from the counters. A *total* is a sum over all items."""
    counters = open_counters(bundle)
    half_lives = counting_settings(counters)["half_lives"]
    counts, totals, has_events, ages = read_counters(counters, pa.array(ids, pa.string()))
    counts, totals, ages = counts[..., 0], totals[:, 0], has_events * np.array(ages)
    distance = abs(as_of - watermark_of(counters)) if np.isfinite(as_of) else 0
    expected = counts[:, -1:] * totals[:-1] / (totals[-1] or 1)
    return {
        "has_events": [has_events],
        "decayed_counts": list(np.log1p(counts).T),
        "decayed_shares": list(np.log((counts + 0.1) / (totals + 1)).T),
        "event_ages": list(np.log1p(ages / half_lives[0])),
        "counts_distance": [np.log1p(distance / half_lives[0])],
        # Only in older bundles:
        "is_new": [~has_events],
        "trend": list(np.log((counts[:, :-1] + 1) / (expected + 1)).T),
        "launch": list(1 / (1 + ages / [[half_lives[-1]], [half_lives[0]]])),
    }


def click_signals(
    bundle: Path,
    manifest: Manifest,
    history: History,
    steps: Mapping[str, np.ndarray],
    ids: Sequence[str],
) -> Signals:
    """Every signal of a click model. The manifest says which its graph takes."""
    events = len(history.items)
    usual = np.array([action["usual_rate"] for action in manifest["actions"]])
    actions = np.zeros((events, len(usual)))
    for column, action in enumerate(manifest["actions"] if events else ()):
        actions[:, column] = steps["events"][:, action["field"]] == action["index"]
    own = lift(actions.sum(axis=0), events, usual, 4)
    signals: Signals = {"user_events": [np.log1p(events)], "user_rates": list(own), "matches": []}

    # `matches` has columns for the item's id and then for each feature. An event counts once for
    # each value that it shares with the candidate.
    same = np.array(ids, str)[:, None] == np.array(history.items, str)
    indices = item_indices(bundle, ids), item_indices(bundle, history.items)
    for shared in [same, *shared_values(bundle, *indices)]:
        count = shared.sum(axis=1)
        closeness = ((shared > 0) * np.arange(events, 0, -1) ** -0.5).max(axis=1, initial=0)
        rates = lift(shared @ actions, count[:, None], usual * np.exp(own), 4)
        signals["matches"] += [np.log1p(count), closeness, *rates.T]
    if not manifest["timing"]:
        return signals

    counters, recipe = open_counters(bundle), manifest.get("recipe")
    day = recipe["day"] if recipe else counting_settings(counters)["period"]
    as_of, times = history.as_of_or_latest, np.array(history.times)
    signals["user_activity"] = [np.log1p(np.sum(times >= as_of - span)) for span in (day, 7 * day)]
    if recipe:
        # `user_pace` compares the user's decayed count of events with an average user's.
        longest = recipe["half_lives"][-1]
        ages = as_of - times if history.times else np.zeros(events)
        filled = 1 - 0.5 ** (max(as_of - recipe["start"], 0) / longest)
        average = recipe["daily_pace"] * longest / day / np.log(2) * filled
        pace = (np.sum(0.5 ** (ages[-1000:] / longest)) + 2) / (average + 2)
        signals["user_pace"] = [np.log(pace)]
    # Counters that go past the as-of time could hold the row's answer, so their signals are 0.
    is_usable = history.as_of is None or history.as_of >= watermark_of(counters)
    for name, columns in counter_signals(counters, day, ids, as_of).items():
        signals[name] = [is_usable * column for column in columns]
    return signals


def counter_signals(counters: pa.Table, day: float, ids: Sequence[str], as_of: float) -> Signals:
    """What a click model reads from the counters."""

    def log_age(ages: Any) -> Any:
        return np.log1p(np.clip(ages, 0, 7 * day) / (day / 96))

    counts, totals, has_events, ages = read_counters(counters, pa.array(ids))
    usual, events = (totals[:, 1:] + 1) / (totals[:, :1] + 2), list(np.log1p(counts[..., 0]).T)
    rates = lift(counts[..., 1:], counts[..., :1], usual, 10)
    return {
        "freshness": [1, log_age(as_of - watermark_of(counters))],
        "item_events": events,
        "item_recent_events": events[:-3],
        "item_shares": list(np.log1p(10_000 * counts[..., 0] / (totals[:, 0] + 10)).T),
        "item_rates": list(rates.reshape(len(counts), -1).T),
        "item_ages": [has_events, *(has_events * log_age(age) for age in ages)],
    }


def open_counters(bundle: Path) -> pa.Table:
    return pa.ipc.open_file(bundle / "counters.arrow").read_all()


def counting_settings(counters: pa.Table) -> Manifest:
    return json.loads(counters.schema.metadata[b"counting"])


def read_counters(counters: pa.Table, ids: pa.Array) -> tuple[Any, Any, Any, Any]:
    """The items' counts, the totals, which items have events, and ages of first and last events."""
    flat = pc.list_flatten(counters["counts"], recursive=True).to_numpy().astype(float)
    everything = flat.reshape(len(counters), counters["counts"].type.list_size, -1)
    rows = pc.index_in(ids.cast(counters["id"].type), counters["id"])
    has_events, rows = rows.is_valid().to_numpy(False), rows.fill_null(0).to_numpy()
    ages = [
        watermark_of(counters) - counters[name].to_numpy()[rows] for name in ("first", "latest")
    ]
    return everything[rows] * has_events[:, None, None], everything.sum(axis=0), has_events, ages


def watermark_of(counters: pa.Table) -> float:
    return json.loads(counters.schema.metadata[b"watermark"])


def lift(hits: Any, events: Any, usual: Any, prior_events: int) -> Any:
    """The log of a rate over its `usual` value, smoothed towards 0."""
    return np.log((hits / usual + prior_events) / (events + prior_events))


def item_indices(bundle: Path, ids: Sequence[str]) -> np.ndarray:
    """Each id's index in the statistics, where cold items follow those that the graph knows."""
    indices = look_up(bundle / "items.parquet", ids)
    if (bundle / "cold-items.parquet").is_file():
        cold = look_up(bundle / "cold-items.parquet", ids)
        return np.where(cold, pq.read_metadata(bundle / "items.parquet").num_rows + cold, indices)
    return indices


def look_up(vocabulary_file: Path, ids: Sequence[str | None]) -> np.ndarray:
    """Each id's index, or 0 if it is unknown."""
    vocabulary = pq.read_table(vocabulary_file)
    rows = pc.index_in(pa.array(ids, vocabulary["id"].type), vocabulary["id"])
    return vocabulary["index"].take(rows).fill_null(0).to_numpy()


def encode(
    spec: Mapping[str, Any], vocabulary_file: Path, values: Sequence[str | None]
) -> np.ndarray:
    if spec["kind"] == "number":
        return buckets(np.array(values, float), spec["edges"])
    codes = look_up(vocabulary_file, [stored_text(value) for value in values])
    if unknown := {value for value, code in zip(values, codes, strict=True) if value and not code}:
        print(f"The network does not know the {spec['name']} {sorted(unknown)}.", file=sys.stderr)
    return codes


def encode_slots(spec: Mapping[str, Any], vocabulary_file: Path, value: str) -> list[int]:
    """One index; or for a list, such as `a,b`, its known ones in rising order and then zeros."""
    if spec["kind"] != "list":
        return encode(spec, vocabulary_file, [value or None]).tolist()
    known = sorted(set(encode(spec, vocabulary_file, value.split(",")).tolist()) - {0})
    return (known + [0] * spec["slots"])[: spec["slots"]]


def stored_text(value: str | None) -> Any:
    """A value as a bundle stores it, where booleans are 1 and 0."""
    return {"true": "1", "false": "0"}.get(str(value).lower(), value)


def buckets(numbers: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    return np.where(np.isnan(numbers), 0, 1 + np.searchsorted(edges, numbers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--history", nargs="*", default=[])
    parser.add_argument("--times", nargs="*", default=[], type=float, metavar="SECONDS")
    parser.add_argument("--event", action="append", default=[], metavar="NAME=A,B,C")
    parser.add_argument("--as-of", type=float, metavar="SECONDS", help="after every event")
    parser.add_argument("--candidates", nargs="+", required=True)
    parser.add_argument("--feature", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--without-popularity", action="store_true")
    args = parser.parse_args()
    given = dict(pair.split("=", 1) for pair in args.feature)
    if not (args.bundle / "manifest.json").is_file():
        parser.error(f"{args.bundle} is not a bundle. Give what `dien-batch export` wrote.")
    items = [*args.history, *args.candidates]
    if unknown := np.array(items)[look_up(args.bundle / "items.parquet", items) == 0].tolist():
        print(f"The network does not know {unknown}.", file=sys.stderr)
    output = "lift" if args.without_popularity else "probabilities"
    of_events = dict(pair.split("=", 1) for pair in args.event)
    history = History(
        args.history,
        args.times,
        {name: values.split(",") for name, values in of_events.items()},
        args.as_of,
    )
    scores = score(args.bundle, history, args.candidates, given, output)
    for item, value in zip(args.candidates, scores, strict=True):
        print(item, *(f"{each:.7g}" for each in np.atleast_1d(value)), sep="\t")
