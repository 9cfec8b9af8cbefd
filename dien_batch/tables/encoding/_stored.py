"""`Encoders` as runs and bundles store it: some keys of the manifest, and some files."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._config import Columns, Recipe, Settings, TaskName
from dien_batch._mapping import to_npy, view_npy
from dien_batch.tables._legacy import Legacy
from dien_batch.tables.columns._types import empty_table
from dien_batch.tables.columns._vocabulary import Vocabulary, parquet_bytes
from dien_batch.tables.encoding._encoders import Encoders
from dien_batch.tables.encoding._fields import Field, FieldSpec
from dien_batch.tables.encoding._seen import SeenInTraining
from dien_batch.tables.encoding._spec import Action, FeatureSpec
from dien_batch.tables.events._timing import Timing

_GROUPS = "profile", "context", "event"
_ITEMS, _RETIRED, _COLD = "items.parquet", "retired-items.npy", "cold-items.parquet"
_ITEM_TYPE, _ITEM_VALUES = "item-type.parquet", "item-values.parquet"
_EVENT_SAMPLE = "event-sample.npy"


class Description(Settings):
    """What the manifests of a run and of a bundle both say."""

    task: TaskName
    profile_fields: list[FieldSpec]
    context_fields: list[FieldSpec]
    event_fields: list[FieldSpec]
    timing: Timing | None
    signals: dict[str, int]
    actions: tuple[Action, ...]
    labels: tuple[str, ...]
    scored_every: float
    baseline: tuple[float, ...]
    unknown_rates: dict[str, float]
    basket_size: float
    usual_wait: float | None
    blend_size: int
    has_comeback: bool
    reads_only_clicks: bool = False
    recipe: Recipe


# The keys that are stored under the names that they have in `FeatureSpec`.
_SPEC_KEYS = [key for key in Description.model_fields if key in FeatureSpec.__dataclass_fields__]


def describe_encoders(encoders: Encoders) -> dict[str, Any]:
    """The keys of a `Description`."""
    spec, seen = encoders.spec, encoders.seen
    return {
        **{f"{group}_fields": [f.spec for f in getattr(encoders, group)] for group in _GROUPS},
        **{key: getattr(spec, key) for key in _SPEC_KEYS},
        **dataclasses.asdict(spec.legacy),
        "blend_size": spec.ranker_width,
        "baseline": seen.baseline,
        "unknown_rates": seen.unknown_rates,
    }


def encoders_to_files(encoders: Encoders) -> dict[str, bytes]:
    ids, count = encoders.items.ids, encoders.embedded_items - 1
    files = {_ITEMS: Vocabulary(ids[:count]).to_parquet()}
    if encoders.cold_items:
        files[_COLD] = Vocabulary(ids[count:]).to_parquet()
    for group in _GROUPS:
        files |= fields_to_files(group, getattr(encoders, group))
    for i, codes in enumerate(encoders.item_features):
        files[f"item-features-{i}.npy"] = to_npy(codes.astype(np.int32))
    if len(encoders.retired):
        files[_RETIRED] = to_npy(encoders.retired.astype(np.int32))
    if len(encoders.seen.event_sample):
        files[_EVENT_SAMPLE] = to_npy(encoders.seen.event_sample)
    if encoders.item_type is not None:
        no_ids = empty_table(pa.schema({"item_id": encoders.item_type}))
        files[_ITEM_TYPE] = parquet_bytes(no_ids, compression="snappy")
    if encoders.item_values is not None:
        files[_ITEM_VALUES] = parquet_bytes(encoders.item_values)
    return files


def encoders_from_files(
    files: Mapping[str, bytes], stored: Description, columns: Columns, max_history: int
) -> Encoders:
    spec = FeatureSpec(
        columns,
        max_history,
        ranker_width=stored.blend_size,
        legacy=Legacy(stored.usual_wait, stored.has_comeback),
        **{key: getattr(stored, key) for key in _SPEC_KEYS},
    )
    seen = SeenInTraining(stored.unknown_rates, baseline=stored.baseline)
    if _EVENT_SAMPLE in files:
        seen = dataclasses.replace(seen, event_sample=view_npy(files[_EVENT_SAMPLE]))
    values: dict[str, Any] = {
        group: fields_from_files(group, getattr(stored, f"{group}_fields"), files)
        for group in _GROUPS
    }
    features = sum(name.startswith("item-features-") for name in files)
    values["item_features"] = [
        np.load(io.BytesIO(files[f"item-features-{i}.npy"])) for i in range(features)
    ]
    if _RETIRED in files:
        values["retired"] = np.load(io.BytesIO(files[_RETIRED]))
    if _ITEM_VALUES in files:
        values["item_values"] = pq.read_table(pa.BufferReader(files[_ITEM_VALUES]))
    if _ITEM_TYPE in files:
        values["item_type"] = pq.read_schema(pa.BufferReader(files[_ITEM_TYPE])).types[0]
    items = Vocabulary.from_parquet(files[_ITEMS])
    if _COLD in files:
        cold = Vocabulary.from_parquet(files[_COLD]).ids
        items, values["cold_items"] = Vocabulary(pa.concat_arrays([items.ids, cold])), len(cold)
    return Encoders(spec, items, seen=seen, **values)


def fields_to_files(group: str, fields: Sequence[Field]) -> dict[str, bytes]:
    # Numbered, because a column's name need not be a safe file name.
    return {f"{group}-{i}.parquet": field.values.to_parquet() for i, field in enumerate(fields)}


def fields_from_files(
    group: str, specs: Sequence[FieldSpec], files: Mapping[str, bytes]
) -> list[Field]:
    return [
        Field(spec, Vocabulary.from_parquet(files[f"{group}-{i}.parquet"]))
        for i, spec in enumerate(specs)
    ]
