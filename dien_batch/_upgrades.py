"""One step from each stored format to the next. No code after these knows of versions.

They spell out every value, so that changing a default never changes what a stored model means.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Fields = dict[str, Any]
ReadFile = Callable[[str], bytes]
Upgrade = Callable[[Fields, ReadFile], Fields]
"""From a manifest's fields, and the files beside it, to the fields of the next version."""

_SINCE_2: Fields = {"latest_event": None, "event_fields": [], "timing": None, "unknown_rates": {}}
_SINCE_3: Fields = {
    "labels": [],
    "actions": [],
    "scored_every": 0,
    "baseline": [],
    "trained_on": [],
    "basket_size": 1,
    "usual_wait": None,
    "blend_size": 16,
    "has_comeback": True,
    "reads_only_clicks": False,
}
_CONFIG_SINCE_2: Fields = {
    "features": {"event": [], "text": []},
    "model": {"state_width": None, "time": False, "head_norm": False},
    "training": {"averaging": 0.0, "target_weights": {}},
}
_CONFIG_SINCE_3: Fields = {
    "model": {"signals": False, "similarity": False},
    "training": {"labels": [], "scored_every": "0", "ignore_time": False, "negative_rate": 1.0},
}
_SIGNALS_OF_2 = "covisitation", "transition", "seen", "times_seen", "age", "is_latest"
_TIME_SIGNALS_OF_2 = "time_since_seen", "recency", "has_moment", "wait"


def _run_1(fields: Fields, _: ReadFile) -> Fields:
    return (
        _SINCE_2
        | fields
        | {
            "config": _with_keys(fields["config"], _CONFIG_SINCE_2),
            "epochs": [{"validation_ndcg": None} | epoch for epoch in fields["epochs"]],
        }
    )


def _run_2(fields: Fields, read: ReadFile) -> Fields:
    fields = _run_1(fields, read)  # some files of version 2 lack these keys too
    config = _with_keys(fields["config"], _CONFIG_SINCE_3)
    if state_size := config["model"].pop("state_size"):
        config["model"]["state_width"] = state_size * len(fields["item_fields"])
    is_next_item = config["model"]["auxiliary"] == "next_item"
    # The network of a run is built anew, and today's takes popularity as two more signals.
    signals = {"popularity": 1, "recent_popularity": 1} | _signals_of_2(fields, read)
    return (
        _SINCE_3
        | fields
        | {
            "config": config,
            "task": "next_item" if is_next_item else "click",
            "signals": signals if is_next_item else {},
        }
    )


def _bundle_1(fields: Fields, _: ReadFile) -> Fields:
    return _SINCE_2 | fields


def _bundle_2(fields: Fields, read: ReadFile) -> Fields:
    fields, is_next_item = _bundle_1(fields, read), "signals" in fields["inputs"]
    return (
        _SINCE_3
        | fields
        | {
            "task": "next_item" if is_next_item else "click",
            "signals": _signals_of_2(fields, read) if is_next_item else {},
        }
    )


def _with_recipe(fields: Fields, read: ReadFile) -> Fields:
    """Up to format 3, the counters themselves said how a log is counted."""
    counting: Fields = {"half_lives": [], "tick": 0, "period": 86_400, "cap": 50}
    if "counters.arrow" in fields["checksums"]:
        metadata = pa.ipc.open_file(read("counters.arrow")).schema.metadata
        counting = json.loads(metadata[b"counting"])
    recipe = {
        "time_unit": None,
        "time_zone": None,
        "scored_every": None if fields["task"] == "next_item" else fields["scored_every"],
        "resolution": counting["tick"],
        "day": counting["period"],
        "half_lives": counting["half_lives"],
        "pair_half_life": None,
        "start": 0,
        "daily_pace": 0,
        "silence": counting["period"],
        "daily_events": counting["cap"],
        "daily_repeats": None,
        "target_weights": {},
    }
    return fields | {"recipe": recipe}


def _run_3(fields: Fields, read: ReadFile) -> Fields:
    added: Fields = {
        "model": {"extractor_width": None, "evolution_steps": None, "learns_temperature": False},
        "training": {"daily_events": None, "daily_repeats": None},
    }
    return _with_recipe(fields, read) | {"config": _with_keys(fields["config"], added)}


def _bundle_3(fields: Fields, read: ReadFile) -> Fields:
    return _with_recipe(fields, read) | {"item_fields": [], "adds_item_fields": False}


RUN_UPGRADES: Mapping[int, Upgrade] = {1: _run_1, 2: _run_2, 3: _run_3}
BUNDLE_UPGRADES: Mapping[int, Upgrade] = {1: _bundle_1, 2: _bundle_2, 3: _bundle_3}


def _signals_of_2(fields: Fields, read: ReadFile) -> dict[str, int]:
    names = *_SIGNALS_OF_2, "history_length", *(_TIME_SIGNALS_OF_2 if fields["timing"] else ())
    counted_values = 0
    for number, spec in enumerate(fields["event_fields"]):
        values = pq.read_metadata(pa.BufferReader(read(f"event-{number}.parquet"))).num_rows
        values = len(spec["edges"]) + 1 if spec["kind"] == "number" else values
        counted_values += values if values <= 16 else 0
    return dict.fromkeys(names, 1) | ({"seen_as": counted_values} if counted_values else {})


def _with_keys(config: Fields, added: Fields) -> Fields:
    return {section: added.get(section, {}) | values for section, values in config.items()}
