"""A bundle: the ONNX graph and the vocabulary that goes with it."""

from dataclasses import dataclass

from dien_batch._config import Columns, Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch.scoring._graph import INPUTS, OUTPUTS
from dien_batch.tables._vocabulary import Vocabulary

_GRAPH = "model.onnx"
_ITEMS = "items.parquet"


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
    """The names used in training, which are the defaults in scoring."""
    max_history: int
    inputs: dict[str, tuple[str, ...]]
    outputs: dict[str, tuple[str, ...]]
    parity: Parity

    @property
    def model_checksum(self) -> str:
        return self.checksums[_GRAPH]


@dataclass(frozen=True)
class Bundle:
    manifest: BundleManifest
    graph: bytes
    items: Vocabulary

    @classmethod
    def load(cls, folder: Location, manifest: BundleManifest | None = None) -> "Bundle":
        """With a `manifest` read earlier, a bundle that was replaced since then is refused."""
        manifest = manifest or BundleManifest.read(folder)
        files = manifest.read_files(folder)
        return cls(manifest, files[_GRAPH], Vocabulary.from_parquet(files[_ITEMS]))


def write_bundle(
    folder: Location, graph: bytes, items: Vocabulary, columns: Columns, max_history: int, parity: Parity
) -> None:
    BundleManifest.write(
        folder,
        {_GRAPH: graph, _ITEMS: items.to_parquet()},
        columns=columns,
        max_history=max_history,
        inputs=INPUTS,
        outputs=OUTPUTS,
        parity=parity,
    )
