"""A bundle: the ONNX graph and the vocabularies that go with it."""

from dataclasses import dataclass

from dien_batch._config import Columns, Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch.scoring._graph import OUTPUTS, Shape, input_shapes
from dien_batch.tables._encoders import Encoders
from dien_batch.tables._fields import FieldSpec

_GRAPH = "model.onnx"


class Parity(Settings):
    """How ONNX Runtime compared with PyTorch at export."""

    max_difference: float
    tolerance: float
    shapes: list[tuple[int, int, int]]
    """Users, steps and candidates of each comparison."""


class BundleManifest(Manifest):
    KIND = "bundle"
    FILE = "manifest.json"
    VERSION = 1
    MADE_BY = "dien-batch export"

    columns: Columns
    max_history: int
    profile_fields: list[FieldSpec]
    context_fields: list[FieldSpec]
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    parity: Parity

    @property
    def model_checksum(self) -> str:
        return self.checksums[_GRAPH]


@dataclass(frozen=True)
class Bundle:
    manifest: BundleManifest
    graph: bytes
    encoders: Encoders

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
        )
        return cls(manifest, files[_GRAPH], encoders)


def write_bundle(folder: Location, graph: bytes, encoders: Encoders, parity: Parity) -> None:
    BundleManifest.write(
        folder,
        {_GRAPH: graph, **encoders.to_files()},
        columns=encoders.columns,
        max_history=encoders.max_history,
        profile_fields=[field.spec for field in encoders.profile],
        context_fields=[field.spec for field in encoders.context],
        inputs=input_shapes(encoders),
        outputs=OUTPUTS,
        parity=parity,
    )
