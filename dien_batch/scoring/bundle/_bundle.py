"""A bundle: the ONNX graph and the vocabularies that go with it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from dien_batch._config import Columns, Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch.retrieval import Retriever
from dien_batch.scoring.bundle._kernel_parts import Fused
from dien_batch.scoring.bundle._probes import Probes
from dien_batch.tables import Encoders, FieldSpec, Shape, Timing

Precision = Literal["fp32", "fp16"]
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2}
"""How far a probability may be from PyTorch's."""
_GRAPH = "model.onnx"
_PROBES = "probes.json"
_FUSED = "fused.npz"


class Parity(Settings):
    """How ONNX Runtime compared with PyTorch at export."""

    max_difference: float
    tolerance: float
    shapes: list[tuple[int, int, int]]
    """Users, steps and candidates of each comparison."""


class BundleManifest(Manifest):
    """A bundle's `manifest.json`. export/README.md describes it."""

    KIND = "bundle"
    FILE = "manifest.json"
    VERSION = 2
    MADE_BY = "dien-batch export"

    columns: Columns
    max_history: int
    profile_fields: list[FieldSpec]
    context_fields: list[FieldSpec]
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    precision: Precision
    parity: Parity
    latest_event: str | None = None
    """The time of the latest event that training saw, if it is known."""
    event_fields: tuple[FieldSpec, ...] = ()
    timing: Timing | None = None
    unknown_rates: dict[str, float] = Field(default_factory=dict)

    @property
    def model_checksum(self) -> str:
        return self.checksums[_GRAPH]


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory, checked against its checksums."""

    manifest: BundleManifest
    graph: bytes
    encoders: Encoders
    probes: Probes
    retriever: Retriever | None
    """None if the run had no statistics: one of version 1, or from RecBole."""
    fused: Fused | None
    """None if the kernels do not cover the model."""
    nbytes: int
    """Of all its files."""

    @classmethod
    def load(cls, folder: Location, manifest: BundleManifest | None = None) -> "Bundle":
        """With a `manifest` read earlier, a bundle that was replaced since then is refused."""
        manifest = manifest or BundleManifest.read(folder)
        files = manifest.read_files(folder)
        encoders = Encoders.from_files(
            files,
            manifest.columns,
            manifest.max_history,
            manifest.profile_fields,
            manifest.context_fields,
            next_item="signals" in manifest.inputs,
            event=manifest.event_fields,
            timing=manifest.timing,
            unknown_rates=manifest.unknown_rates,
        )
        probes = Probes.from_json(files[_PROBES], encoders.inputs)
        return cls(
            manifest,
            files[_GRAPH],
            encoders,
            probes,
            Retriever.from_files(files),
            Fused.from_bytes(files[_FUSED]) if _FUSED in files else None,
            sum(map(len, files.values())),
        )


def write_bundle(
    folder: Location,
    graph: bytes,
    fused: Fused | None,
    encoders: Encoders,
    probes: Probes,
    precision: Precision,
    parity: Parity,
    retriever: Retriever | None,
    latest_event: str | None,
) -> None:
    files = {_GRAPH: graph, _PROBES: probes.to_json(), **encoders.to_files()}
    files |= {_FUSED: fused.to_bytes()} if fused else {}
    BundleManifest.write(
        folder,
        files | (retriever.to_files() if retriever else {}),
        {},
        columns=encoders.columns,
        max_history=encoders.max_history,
        profile_fields=[field.spec for field in encoders.profile],
        context_fields=[field.spec for field in encoders.context],
        inputs={each.name: each.axes for each in encoders.inputs},
        outputs=encoders.outputs,
        precision=precision,
        parity=parity,
        latest_event=latest_event,
        event_fields=[field.spec for field in encoders.event],
        timing=encoders.timing,
        unknown_rates=encoders.unknown_rates,
    )
