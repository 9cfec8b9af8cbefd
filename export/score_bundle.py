"""Score one user's candidates with a bundle, using only onnxruntime, numpy and pyarrow.

python export/score_bundle.py BUNDLE --history a b c --candidates d e --feature country=FR
python export/score_bundle.py BUNDLE --history a b --times 60 90 --event action=view,buy ...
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


@dataclass
class History:
    """One user's events before the moment of scoring, oldest first. It has no tiebreak."""

    items: Sequence[str]
    times: Sequence[float] = ()
    """In seconds, or as in training if the manifest's `seconds_per_unit` is null."""
    features: Mapping[str, Sequence[str]] = field(default_factory=dict)
    moment: float | None = None


def score(
    bundle: Path,
    history: History,
    candidates: Sequence[str],
    features: Mapping[str, str],
    output: str = "scores",
) -> np.ndarray:
    """`features` has the profile and the context, by column name. An empty value is missing."""
    manifest = json.loads((bundle / "manifest.json").read_text(encoding="utf-8"))
    if manifest["format_version"] > 3:
        raise SystemExit("This example reads bundles up to format version 3.")
    require_names(features, [*manifest["profile_fields"], *manifest["context_fields"]], "--feature")
    if history.items:
        require_names(history.features, manifest.get("event_fields", []), "--event")
    if history.times and len(history.times) != len(history.items):
        raise SystemExit("Give one of --times for each item of --history.")
    if history.times and history.moment is not None and history.moment <= max(history.times):
        raise SystemExit("--as-of must be after every event. Leave the later events out.")

    if manifest.get("usual_wait") is not None and history.times and history.moment is None:
        watermark = watermark_of(pa.ipc.open_file(bundle / "counters.arrow").read_all())
        later = history.times[-1] + manifest["usual_wait"]
        history = replace(history, moment=watermark if history.times[-1] < watermark else later)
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
            encode(spec, bundle / f"{group}-{number}.parquet", [features[spec["name"]] or None])[0]
            for number, spec in enumerate(manifest[f"{group}_fields"])
        ]
        if codes:
            inputs[group] = np.tile(np.array(codes, np.int64), shape)
    if "signals" in manifest["inputs"]:
        if manifest.get("task") == "click":
            columns = click_signals(bundle, manifest, history, steps, candidates)
        else:
            columns = next_item_signals(bundle, manifest, history, steps, inputs["candidates"][0])
        inputs["signals"] = np.column_stack(np.broadcast_arrays(*columns)).astype(np.float32)[None]

    session = onnxruntime.InferenceSession(
        bundle / "model.onnx", providers=["CPUExecutionProvider"]
    )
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
        if history.moment is None:
            ages = buckets(times[-1:] - times, edges)
            steps["ages"] = np.where(ages == 0, 0, ages + len(edges) + 1)
        else:
            steps["ages"] = buckets(history.moment - times, edges)
    return steps


def next_item_signals(
    bundle: Path,
    manifest: Manifest,
    history: History,
    steps: Mapping[str, np.ndarray],
    candidates: np.ndarray,
) -> list[Any]:
    """The columns of the input `signals`."""
    newest_first, names = steps["history"][::-1], manifest.get("signals", ())
    ages = np.arange(len(newest_first))  # in baskets
    if manifest.get("basket_size", 1) > 1 and history.times:
        ages = np.unique(-np.array(history.times[::-1]), return_inverse=True)[1]
    sizes, latest = np.bincount(ages)[ages], np.arange(len(ages)) < 1000

    def related(name: str, baskets: int, decay: float) -> np.ndarray:
        """[items]: the sum over the events of their weight times that from their item."""
        pairs = pq.read_table(bundle / f"{name}.parquet")
        sources, targets, weights = (column.to_numpy() for column in pairs.columns)
        size = pq.read_metadata(bundle / "items.parquet").num_rows + 1
        own = np.bincount(newest_first, latest * (ages < baskets) * decay**ages / sizes**0.5, size)
        return np.bincount(targets, own[sources] * weights, size)

    same = (candidates[:, None] == newest_first) & (newest_first != 0)
    seen, sightings = same.any(axis=1), same & (same.cumsum(axis=1) <= 32)
    age = (same & (same.cumsum(axis=1) == 1)) @ ages
    counts = pq.read_table(bundle / "popularity.parquet")
    columns: list[Any] = []
    for name in ("count", "recent_count") if "popularity" in names else ():
        smoothed = counts[name].to_numpy().astype(float) + 1
        columns.append(np.log(smoothed / smoothed.sum())[candidates])
    columns += [
        np.log1p(100 * related("covisitation", 16, 0.6)[candidates]),
        np.log1p(100 * related("transitions", 4, 0.3)[candidates]),
        seen,
        np.log1p(same.sum(axis=1)),
        np.log1p(age),
        seen & (age == 0),
        np.log1p(min(len(newest_first), manifest["max_history"])),
    ]
    of_time = []
    if timing := manifest.get("timing"):
        of_time = time_signals(history, sightings, timing["typical_gap"])
    columns += of_time[:4]
    for number, spec in enumerate(manifest.get("event_fields", [])):
        values = pq.read_metadata(bundle / f"event-{number}.parquet").num_rows
        values = len(spec["edges"]) + 1 if spec["kind"] == "number" else values
        for value in range(1, values + 1) if values <= 16 else ():
            matching = sightings & (steps["events"][::-1, number] == value)
            columns.append(np.log1p(matching.sum(axis=1)))
    if "frequency" not in names:  # format 2 ends here
        return columns

    if "taste" in names:
        tastes = related("tastes", 50, 0.9)
        columns.append(np.log1p(30 * tastes[candidates] / (tastes.max() or 1)))
    columns.append(counts["repeat_lift"].to_numpy()[candidates])
    columns += trend_signals(bundle, candidates)[: None if "trend" in names else 1]
    baskets, events = len(set(ages)), len(ages)
    columns += [*np.log1p([baskets, events]), (events - len(set(history.items))) / (events + 1)]
    columns += [np.log1p(sightings @ decay**ages) for decay in (0.5, 0.8, 0.95)]
    since = (sightings * (ages + 1)).max(axis=1, initial=0)
    columns += list(
        np.log1p([same.sum(axis=1) / (baskets + 1), sightings.sum(axis=1) / (since + 1)])
    )
    return columns + of_time[4:]


def trend_signals(bundle: Path, candidates: np.ndarray) -> list[Any]:
    """`is_new`, `trend` and `launch`."""
    counters = pa.ipc.open_file(bundle / "counters.arrow").read_all()
    half_lives = json.loads(counters.schema.metadata[b"counting"])["half_lives"]
    items = pq.read_table(bundle / "items.parquet")
    ids = items["id"].take(pc.index_in(pa.array(candidates), items["index"].cast(pa.int64())))
    counts, totals, has_events, ages = read_counters(counters, ids)
    expected = counts[:, -1] * totals[:-1, 0] / totals[-1]
    trend = np.log((counts[:, :-1, 0] + 1) / (expected + 1))
    launch = 1 / (1 + has_events * np.array(ages) / [[half_lives[-1]], [half_lives[0]]])
    return [~has_events, *trend.T, *launch]


def click_signals(
    bundle: Path,
    manifest: Manifest,
    history: History,
    steps: Mapping[str, np.ndarray],
    candidates: Sequence[str],
) -> list[Any]:
    """The columns of the input `signals`."""
    columns, events = [], len(history.items)
    usual = np.array([action["usual_rate"] for action in manifest["actions"]])
    actions = np.zeros((events, len(usual)))
    for column, action in enumerate(manifest["actions"] if events else ()):
        actions[:, column] = steps["events"][:, action["field"]] == action["index"]

    activity = []
    if manifest["timing"]:
        counters = pa.ipc.open_file(bundle / "counters.arrow").read_all()
        half_lives = json.loads(counters.schema.metadata[b"counting"])["half_lives"]
        moment = max(history.times, default=-np.inf) if history.moment is None else history.moment
        columns += counter_signals(counters, half_lives, candidates, moment)
        if history.moment is not None and moment < watermark_of(counters):
            columns = [0 * column for column in columns]
        activity = [np.sum(np.array(history.times) >= moment - span) for span in half_lives[-2:]]
    columns += list(np.log1p([events, *activity]))
    own = lift(actions.sum(axis=0), events, usual, 4)
    columns += list(own)

    # [candidates, events]: how many values of the item, and then of each feature, they share.
    matches = [np.array(candidates, str)[:, None] == np.array(history.items, str)]
    for file in sorted(bundle.glob("item-features-*.npy")):
        codes = np.load(file)
        theirs = codes[look_up(bundle / "items.parquet", candidates)][:, None, :, None]
        shared = (theirs == codes[steps["history"]][:, None]) & (theirs != 0)
        matches.append(shared.sum(axis=(2, 3)))
    for shared in matches:
        count = shared.sum(axis=1)
        lately = ((shared > 0) * np.arange(events, 0, -1) ** -0.5).max(axis=1, initial=0)
        rates = lift(shared @ actions, count[:, None], usual * np.exp(own), 4)
        columns += [np.log1p(count), lately, *rates.T]
    return columns


def counter_signals(
    counters: pa.Table, half_lives: Sequence[float], candidates: Sequence[str], moment: float
) -> list[Any]:
    def log_age(ages: Any) -> Any:
        return np.log1p(np.clip(ages, 0, half_lives[-1]) / half_lives[0])

    counts, totals, has_events, ages = read_counters(counters, pa.array(candidates))
    usual = (totals[:, 1:] + 1) / (totals[:, :1] + 2)
    return [
        1,
        log_age(moment - watermark_of(counters)),
        *np.log1p(counts[..., 0]).T,
        *np.log1p(10_000 * counts[..., 0] / (totals[:, 0] + 10)).T,
        *lift(counts[..., 1:], counts[..., :1], usual, 10).reshape(len(counts), -1).T,
        has_events,
        *(has_events * log_age(age) for age in ages),
    ]


def read_counters(counters: pa.Table, ids: pa.Array) -> tuple[Any, Any, Any, Any]:
    """The items' counts, the totals, which items have events, and their first and latest's ages."""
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
    return np.log((hits / usual + prior_events) / (events + prior_events))


def time_signals(history: History, sightings: np.ndarray, typical_gap: float) -> list[Any]:
    """`sightings` [candidates, events] marks the candidates' own events, the newest first."""
    ages, wait, has_moment = np.arange(len(history.items), dtype=float), 0.0, False
    if history.times:
        ages = (history.times[-1] - np.array(history.times[::-1])) / typical_gap
        if history.moment is not None:
            wait, has_moment = (history.moment - history.times[-1]) / typical_gap, True
    ages, seen = ages + wait, sightings.any(axis=1)
    latest = sightings & (sightings.cumsum(axis=1) == 1)
    recency = np.log(np.where(seen, sightings @ (1 + ages) ** -0.7, 1))
    earliest = (sightings * ages).max(axis=1, initial=0)
    rhythm = (earliest - latest @ ages) / (sightings.sum(axis=1) - 1).clip(min=1)
    overdue = [rhythm > 0, (rhythm > 0) * (np.log1p(latest @ ages) - np.log1p(rhythm))]
    return [np.log1p(latest @ ages), recency, has_moment, np.log1p(wait), *overdue]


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
    # A bundle spells booleans as 1 and 0.
    spelled = [{"true": "1", "false": "0"}.get(str(value).lower(), value) for value in values]
    codes = look_up(vocabulary_file, spelled)
    if unknown := {value for value, code in zip(values, codes, strict=True) if value and not code}:
        print(f"The network does not know the {spec['name']} {sorted(unknown)}.", file=sys.stderr)
    return codes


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
