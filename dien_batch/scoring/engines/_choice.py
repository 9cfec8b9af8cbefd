"""Choosing the engine that runs a bundle."""

import logging

from dien_batch._errors import DienError
from dien_batch.scoring.bundle._bundle import Bundle
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.engines._devices import Hardware
from dien_batch.scoring.engines._onnx import CpuEngine, GpuEngine
from dien_batch.scoring.engines._ranker import ScoreEstimator

_log = logging.getLogger(__name__)


def open_engine(bundle: Bundle, hardware: Hardware) -> Engine:
    """Any number of threads may use the engine at once."""
    engine = _choose(bundle, hardware)
    engine.ranker = ScoreEstimator(bundle.graph)
    return engine


def _choose(bundle: Bundle, hardware: Hardware) -> Engine:
    try:
        # On a card that ONNX Runtime has no code for, sessions open and only the probes fail.
        if gpus := hardware.open_on_gpus(bundle.graph):
            return GpuEngine(bundle, gpus, hardware.allow_tf32)
    except DienError as error:
        if hardware.requires_gpu:
            raise
        _log.warning("Scoring on the CPU. %s", error)
    if hardware.engine == "onnxruntime":
        return CpuEngine(bundle)
    if bundle.fused is None:
        _log.info(
            "Scoring with ONNX Runtime: the fused kernel needs an fp32 bundle with an evolving "
            "layer, exported by this release, and of no subclass."
        )
        return CpuEngine(bundle)
    try:
        from dien_batch.scoring.engines._fused import FusedEngine

        return FusedEngine(bundle)
    except Exception as error:  # whatever stops the kernel, the graph gives the same scores
        engine = CpuEngine(bundle)
        _log.warning("Scoring with ONNX Runtime, since the fused kernel cannot run: %s", error)
        return engine
