"""`info`: what a run, a bundle or a scored table is, and what it was made from."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError, explaining_os_errors
from dien_batch._storage import Location, PathLike
from dien_batch.manifests._kinds import BundleManifest, RunManifest
from dien_batch.manifests._provenance import public_path
from dien_batch.tables import SUMMARY_KEY, FieldSpec, read_summary

_COUNTERS = "counters.arrow"
_SUMMARY_KEYS = [
    "format_version", "release", "model_checksum", "model", "tables", "options", "rules", "counts",
    "warnings",
]  # fmt: skip


@explaining_os_errors
def info(path: PathLike) -> dict[str, Any]:
    """What `dien-batch info --json` prints about a run, a bundle or a scored table.

    A value is None where an earlier release did not record it. docs/output.md lists the keys.
    """
    place = Location.parse(path)
    if not place.exists():
        raise DienError(f"{place} does not exist. Check the path.")
    for kind in () if place.is_file() else (RunManifest, BundleManifest):
        if (place / kind.FILE).is_file():
            manifest, files = kind.read_all(place, only=[_COUNTERS])
            counters = _COUNTERS in files and pa.ipc.open_file(files[_COUNTERS]).schema.metadata
            watermark = json.loads(counters[b"watermark"]) if counters else None
            return describe_model(place, manifest, watermark)
    summary = _summary_of_file(place) if place.is_file() else read_summary(place)
    if not summary:
        raise DienError(
            f"{place} is not a run, a bundle or a scored table. Give what `dien-batch train`, "
            "`export`, `refresh`, `score`, `predict`, `related` or `vectors` wrote, and not a "
            "folder of several."
        )
    facts = {key: summary.get(key) for key in _SUMMARY_KEYS}
    return {"kind": "table", "path": public_path(place), **facts}


def describe_model(
    folder: Location, manifest: RunManifest | BundleManifest, watermark: float | None
) -> dict[str, Any]:
    """`info` for a model. A scored table stores it too, since its bundle may soon be replaced."""
    provenance, timing = manifest.provenance, manifest.timing
    steps = [step.model_dump(mode="json") for step in provenance.steps]
    item_features: dict[str, str] | None
    if isinstance(manifest, RunManifest):
        columns, item_features = manifest.config.columns, _kinds(manifest.item_fields[1:])
    else:
        columns, item_features = manifest.columns, provenance.item_features
    return {
        "kind": manifest.KIND,
        "path": public_path(folder),
        "format_version": manifest.format_version,
        "release": steps[-1]["release"] if steps else None,
        "model_checksum": manifest.model_checksum,
        "task": manifest.task,
        "network": provenance.network,
        "labels": list(manifest.labels),
        "columns": columns.model_dump(exclude_none=True),
        "recipe": manifest.recipe.model_dump(mode="json"),
        "features": {
            "item": item_features,
            "user": _kinds(manifest.profile_fields),
            "context": _kinds(manifest.context_fields),
            "event": _kinds(manifest.event_fields),
        },
        "signals": list(manifest.signals),
        "validation": provenance.validation,
        "latest_event": manifest.latest_event,
        "watermark": timing.show(watermark) if timing and watermark is not None else None,
        "steps": steps,
    }


def _kinds(fields: list[FieldSpec]) -> dict[str, str]:
    return {field.name: field.kind for field in fields}


def _summary_of_file(file: Location) -> dict[str, Any] | None:
    """`predict` keeps its summary in the footer of its Parquet file."""
    with suppress(pa.ArrowInvalid):
        footer = pq.read_metadata(file.path, filesystem=file.filesystem).metadata or {}
        return json.loads(footer.get(SUMMARY_KEY, "null"))
    return None
