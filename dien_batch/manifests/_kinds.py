"""The manifests of a run and of a bundle."""

from typing import Literal

from dien_batch._config import Columns, Config, Settings
from dien_batch._formats import Manifest
from dien_batch.manifests._legacy import upgrade_bundle, upgrade_run
from dien_batch.manifests._provenance import Provenance
from dien_batch.tables import Description, FieldSpec, Shape

Precision = Literal["fp32", "fp16"]
REPORT = "report.html"


class Epoch(Settings):
    """What one epoch of training measured."""

    number: int
    loss: float
    validation_loss: float
    validation_auc: float | None
    """None if the held-out samples all have one label."""
    validation_ndcg: float | None = None
    """NDCG at 50, over the whole catalog. Only a next-item model has it."""


class RunManifest(Manifest, Description):
    """A run's `run.json`."""

    KIND = "run"
    FILE = "run.json"
    VERSION = 4
    MADE_BY = "dien-batch train"
    UPGRADE = upgrade_run
    CHECKPOINT = "checkpoint.pt"
    UNLISTED = CHECKPOINT, REPORT

    config: Config
    item_fields: list[FieldSpec]
    epochs: list[Epoch]
    kept_epoch: int
    latest_event: str | None
    trained_on: tuple[int, ...]
    """Hashes of some training rows, by which a backtest detects that it was trained on them."""
    provenance: Provenance = Provenance()


class Parity(Settings):
    """How ONNX Runtime compared with PyTorch at export."""

    max_difference: float
    tolerance: float
    shapes: list[tuple[int, int, int]]
    """The numbers of users, steps and candidates in each comparison."""


class BundleManifest(Manifest, Description):
    """A bundle's `manifest.json`. export/README.md describes it."""

    KIND = "bundle"
    FILE = "manifest.json"
    VERSION = 4
    MADE_BY = "dien-batch export"
    UPGRADE = upgrade_bundle

    columns: Columns
    max_history: int
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    precision: Precision
    parity: Parity
    latest_event: str | None
    trained_on: tuple[int, ...]
    """This and `latest_event` are the run's. A refresh changes neither."""
    item_fields: list[FieldSpec]
    adds_item_fields: bool
    """Whether an item's vector is the sum of its fields' vectors, and not their concatenation."""
    provenance: Provenance = Provenance()
