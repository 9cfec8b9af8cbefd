"""A bundle: the ONNX graph and the vocabularies that go with it."""

from dataclasses import dataclass, replace

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.manifests import BundleManifest, describe_model
from dien_batch.retrieval import Retriever
from dien_batch.scoring.bundle._graph import Graph
from dien_batch.scoring.bundle._item_encoder import ItemEncoder
from dien_batch.scoring.bundle._kernel_parts import Fused
from dien_batch.scoring.bundle._probes import Probes
from dien_batch.tables import (
    Clock,
    Encoders,
    describe_encoders,
    encoders_from_files,
    encoders_to_files,
)

TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2}
"""How far a probability may be from PyTorch's, by the bundle's precision."""
_PROBES = "probes.json"
_FUSED = "fused.npz"
_ROUNDING = 1e-5  # two times in seconds that are closer than this are the same


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory, checked against its checksums."""

    manifest: BundleManifest
    graph: Graph
    encoders: Encoders
    probes: Probes
    retriever: Retriever | None
    """None if the run had no statistics: one from RecBole, for example."""
    fused: Fused | None
    """None if the kernels do not cover the model."""
    item_encoder: ItemEncoder | None
    nbytes: int
    """The size of all its files."""
    folder: Location

    @classmethod
    def load(cls, folder: Location, expected: BundleManifest | None = None) -> "Bundle":
        """`expected` is a manifest that was read earlier. A bundle that differs is refused."""
        manifest, files = BundleManifest.read_all(folder)
        if expected and expected.checksums != manifest.checksums:
            raise DienError(
                f"The bundle {folder} was replaced after the job had started. Run the job again, "
                "and write the next bundle to another folder while one runs."
            )
        encoders = encoders_from_files(files, manifest, manifest.columns, manifest.max_history)
        probes = Probes.from_json(files[_PROBES], encoders.inputs)
        if retriever := Retriever.from_files(files, encoders):
            retriever = replace(retriever, refreshed_until=_refreshed_until(manifest, retriever))
        return cls(
            manifest,
            Graph.from_files(files),
            encoders,
            probes,
            retriever,
            Fused.from_bytes(files[_FUSED]) if _FUSED in files else None,
            ItemEncoder.from_files(files, manifest.item_fields, manifest.adds_item_fields),
            sum(map(len, files.values())),
            folder,
        )

    @property
    def can_refresh(self) -> bool:
        counters, spec = self.retriever and self.retriever.statistics.counters, self.encoders.spec
        return bool(counters and counters.days and spec.timing and spec.signals)

    def in_a_summary(self) -> dict[str, object]:
        """What the summary of a scored table says about the bundle that made it."""
        counters = self.retriever and self.retriever.statistics.counters
        model = describe_model(self.folder, self.manifest, counters.watermark if counters else None)
        return {"model_checksum": self.manifest.model_checksum, "model": model}

    def to_files(self) -> dict[str, bytes]:
        set_by_export = "precision", "parity", "latest_event", "trained_on", "provenance"
        fields = {name: getattr(self.manifest, name) for name in set_by_export}
        parts = self.graph, self.fused, self.encoders, self.probes, self.retriever
        return bundle_files(*parts, self.item_encoder, **fields)


def bundle_files(
    graph: Graph,
    fused: Fused | None,
    encoders: Encoders,
    probes: Probes,
    retriever: Retriever | None,
    item_encoder: ItemEncoder | None,
    **manifest_fields: object,
) -> dict[str, bytes]:
    """All files by name. `manifest_fields` are those that do not follow from the parts."""
    files = {**graph.files, _PROBES: probes.to_json(), **encoders_to_files(encoders)}
    files |= {_FUSED: fused.to_bytes()} if fused else {}
    for part in filter(None, [retriever, item_encoder]):
        files |= part.to_files()
    return BundleManifest.with_files(
        files,
        columns=encoders.spec.columns,
        max_history=encoders.spec.max_history,
        inputs={each.name: each.axes for each in encoders.inputs},
        outputs=encoders.outputs,
        item_fields=[field.spec for field in item_encoder.fields] if item_encoder else [],
        adds_item_fields=bool(item_encoder and item_encoder.adds_fields),
        **manifest_fields,
        **describe_encoders(encoders),
    )


def _refreshed_until(manifest: BundleManifest, retriever: Retriever) -> float | None:
    """The time of the latest counted event, if that is later than training's latest event."""
    counters, timing = retriever.statistics.counters, manifest.timing
    if not (counters and timing and manifest.latest_event):
        return None
    trained = timing.read(Clock().parse(manifest.latest_event, "the bundle's latest event"))[0]
    latest = counters.last_counted - counters.recipe.resolution
    return latest if latest > trained + _ROUNDING else None
