"""Train DIEN, export it to ONNX and score Parquet candidates with Apache Beam.

The names in `__all__` are the whole public API. Every module below this one but `nn` is private.
"""

import importlib
import os
from typing import TYPE_CHECKING

from dien_batch._errors import DienError

# ONNX Runtime reads this when it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "DienError",
    "Options",
    "ScoreCandidates",
    "Scorer",
    "Scores",
    "backtest",
    "evaluate",
    "export",
    "info",
    "nn",
    "refresh",
    "related",
    "score",
    "train",
    "vectors",
]

if TYPE_CHECKING:
    from dien_batch import nn
    from dien_batch.evaluation import backtest, evaluate
    from dien_batch.manifests import info
    from dien_batch.onnx_export import export
    from dien_batch.pipeline import ScoreCandidates, related, score, vectors
    from dien_batch.refreshing import refresh
    from dien_batch.scoring import Options, Scorer, Scores
    from dien_batch.training import train
else:
    # Loaded on first use, so that scoring needs no torch and training no Beam.
    _NAMES_BY_PACKAGE = {
        "evaluation": ["backtest", "evaluate"],
        "manifests": ["info"],
        "onnx_export": ["export"],
        "pipeline": ["ScoreCandidates", "related", "score", "vectors"],
        "refreshing": ["refresh"],
        "scoring": ["Options", "Scorer", "Scores"],
        "training": ["train"],
    }

    def __getattr__(name: str) -> object:
        if name == "nn":
            return importlib.import_module(f"{__name__}.nn")
        for package, names in _NAMES_BY_PACKAGE.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{package}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
