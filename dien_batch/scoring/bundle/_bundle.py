"""A bundle: the ONNX graph and the vocabularies that go with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dien_batch._config import Columns, Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch._upgrades import BUNDLE_UPGRADES
from dien_batch.retrieval import Retriever
from dien_batch.scoring.bundle._graph import MODEL, Graph
from dien_batch.scoring.bundle._kernel_parts import Fused
from dien_batch.scoring.bundle._probes import Probes
from dien_batch.tables import Description, Encoders, Shape

Precision = Literal["fp32", "fp16"]
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2}
"""How far a probability may be from PyTorch's."""
_PROBES = "probes.json"
_FUSED = "fused.npz"


class Parity(Settings):
    """How ONNX Runtime compared with PyTorch at export."""

    max_difference: float
    tolerance: float
    shapes: list[tuple[int, int, int]]
    """Users, steps and candidates of each comparison."""


class BundleManifest(Manifest, Description):
    """A bundle's `manifest.json`. export/README.md describes it."""

    KIND = "bundle"
    FILE = "manifest.json"
    VERSION = 3
    MADE_BY = "dien-batch export"
    UPGRADES = BUNDLE_UPGRADES

    columns: Columns
    max_history: int
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    precision: Precision
    parity: Parity
    latest_event: str | None
    trained_on: tuple[int, ...]
    """With `latest_event`, as in the run. A refresh changes neither."""

    @property
    def model_checksum(self) -> str:
        return self.checksums[MODEL]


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
    nbytes: int
    """Of all its files."""

    @classmethod
    def load(cls, folder: Location, manifest: BundleManifest | None = None) -> "Bundle":
        """With a `manifest` read earlier, a bundle that was replaced since then is refused."""
        manifest = manifest or BundleManifest.read(folder)
        files = manifest.read_files(folder)
        encoders = Encoders.from_files(files, manifest, manifest.columns, manifest.max_history)
        probes = Probes.from_json(files[_PROBES], encoders.inputs)
        return cls(
            manifest,
            Graph.from_files(files),
            encoders,
            probes,
            Retriever.from_files(files),
            Fused.from_bytes(files[_FUSED]) if _FUSED in files else None,
            sum(map(len, files.values())),
        )


def write_bundle(
    folder: Location,
    graph: Graph,
    fused: Fused | None,
    encoders: Encoders,
    probes: Probes,
    precision: Precision,
    parity: Parity,
    retriever: Retriever | None,
    latest_event: str | None,
    trained_on: Sequence[int],
) -> None:
    files = {**graph.files, _PROBES: probes.to_json(), **encoders.to_files()}
    files |= {_FUSED: fused.to_bytes()} if fused else {}
    BundleManifest.write(
        folder,
        files | (retriever.to_files() if retriever else {}),
        {},
        columns=encoders.columns,
        max_history=encoders.max_history,
        inputs={each.name: each.axes for each in encoders.inputs},
        outputs=encoders.outputs,
        precision=precision,
        parity=parity,
        latest_event=latest_event,
        trained_on=trained_on,
        **encoders.describe(),
    )
