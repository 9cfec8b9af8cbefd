"""Upgrading the manifests of earlier formats as they are read. No other code knows of versions.

Every added value is spelled out here, so that changing a default never changes a stored model.
"""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Fields = dict[str, Any]
ReadFile = Callable[[str], bytes]
"""Reads a file beside the manifest, by its name."""

# The keys that each format added, with the values that mean what earlier models did.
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
_CONFIG_SINCE_4: Fields = {
    "model": {"extractor_width": None, "evolution_steps": None, "learns_temperature": False},
    "training": {"daily_events": None, "daily_repeats": None},
}
_SIGNALS_OF_2 = "covisitation", "transition", "seen", "times_seen", "age", "is_latest"
_TIME_SIGNALS_OF_2 = "time_since_seen", "recency", "has_moment", "wait"


def upgrade_run(fields: Fields, read: ReadFile) -> Fields:
    """The fields of a `run.json` of any format, as the present format has them."""
    if fields["format_version"] < 3:  # some manifests of format 2 lack the keys of 2 as well
        config = _with_keys(_with_keys(fields["config"], _CONFIG_SINCE_2), _CONFIG_SINCE_3)
        if state_size := config["model"].pop("state_size"):
            config["model"]["state_width"] = state_size * len(fields["item_fields"])
        is_next_item = config["model"]["auxiliary"] == "next_item"
        fields = _as_format_3(fields, read, is_next_item) | {"config": config}
        fields["epochs"] = [{"validation_ndcg": None} | epoch for epoch in fields["epochs"]]
        if is_next_item:  # a run's network is built anew, and now takes popularity as signals
            fields["signals"] = {"popularity": 1, "recent_popularity": 1} | fields["signals"]
    if fields["format_version"] < 4:
        config = _with_keys(fields["config"], _CONFIG_SINCE_4)
        fields |= {"config": config, "recipe": _recipe_of_3(fields, read)}
    return fields


def upgrade_bundle(fields: Fields, read: ReadFile) -> Fields:
    """The fields of a `manifest.json` of any format, as the present format has them."""
    if fields["format_version"] < 3:
        fields = _as_format_3(fields, read, is_next_item="signals" in fields["inputs"])
    if fields["format_version"] < 4:
        recipe = _recipe_of_3(fields, read)
        fields |= {"recipe": recipe, "item_fields": [], "adds_item_fields": False}
    return fields


def _as_format_3(fields: Fields, read: ReadFile, is_next_item: bool) -> Fields:
    fields = _SINCE_2 | _SINCE_3 | fields
    if is_next_item:
        return fields | {"task": "next_item", "signals": _signals_of_2(fields, read)}
    return fields | {"task": "click", "signals": {}}


def _recipe_of_3(fields: Fields, read: ReadFile) -> Fields:
    """Up to format 3 there was no recipe, and the counters' file said how a log is counted."""
    counting: Fields = {"half_lives": [], "tick": 0, "period": 86_400, "cap": 50}
    if "counters.arrow" in fields["checksums"]:
        metadata = pa.ipc.open_file(read("counters.arrow")).schema.metadata
        counting = json.loads(metadata[b"counting"])
    return {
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


def _signals_of_2(fields: Fields, read: ReadFile) -> dict[str, int]:
    """The fixed signals of a next-item model of format 2, and how many columns each has."""
    names = *_SIGNALS_OF_2, "history_length", *(_TIME_SIGNALS_OF_2 if fields["timing"] else ())
    counted_values = 0
    for number, spec in enumerate(fields["event_fields"]):
        values = pq.read_metadata(pa.BufferReader(read(f"event-{number}.parquet"))).num_rows
        values = len(spec["edges"]) + 1 if spec["kind"] == "number" else values
        counted_values += values if values <= 16 else 0
    return dict.fromkeys(names, 1) | ({"seen_as": counted_values} if counted_values else {})


def _with_keys(config: Fields, added: Fields) -> Fields:
    return {section: added.get(section, {}) | values for section, values in config.items()}
