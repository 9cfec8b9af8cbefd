"""What a run and a bundle say about themselves. Reading that needs neither torch nor the model."""

from dien_batch.manifests._info import describe_model, info
from dien_batch.manifests._kinds import (
    REPORT,
    BundleManifest,
    Epoch,
    Parity,
    Precision,
    RunManifest,
)
from dien_batch.manifests._provenance import Origin, Provenance, SourceTable, Step
