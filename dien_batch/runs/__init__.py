"""A stored model: loading it, saving it, and assembling one from foreign weights."""

from dien_batch.manifests import Epoch, RunManifest
from dien_batch.runs._assemble import EmbeddedField, assemble_run
from dien_batch.runs._engine import TorchEngine
from dien_batch.runs._run import Run, build_model, item_vectors

__all__ = [
    "EmbeddedField",
    "Epoch",
    "Run",
    "RunManifest",
    "TorchEngine",
    "assemble_run",
    "build_model",
    "item_vectors",
]
