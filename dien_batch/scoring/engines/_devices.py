"""ONNX Runtime sessions, on the device that was asked for and never silently on another."""

import ctypes
import logging
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import onnxruntime as ort

from dien_batch._errors import DienError
from dien_batch.scoring.bundle._graph import Graph
from dien_batch.scoring.bundle._probes import Compute
from dien_batch.tables import Arrays, Floats

Device = Literal["auto", "cpu", "cuda"]
EngineChoice = Literal["auto", "onnxruntime"]
_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4
# This optimizer is for convolutions, and crashes on some fp16 graphs (microsoft/onnxruntime#28392).
_SKIPPED_OPTIMIZERS = ["NchwcTransformer"]
# What the calls of one process may take on a GPU. ONNX Runtime never gives memory back. These also
# keep every tensor below the 2^31 elements that CUDA kernels can count.
_WHOLE_BYTES, _INTEREST_BYTES = 4_000_000_000, 1_500_000_000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """What the user asked to score on."""

    device: Device = "auto"
    allow_tf32: bool = False
    """TF32 keeps 10 bits of each factor, far too few to stay within 1e-5 of PyTorch."""
    engine: EngineChoice = "auto"
    """What runs a bundle on a CPU."""
    gpu_bytes: int = _WHOLE_BYTES + _INTEREST_BYTES
    """The GPU memory for one process's calls. It is less where many processes share a GPU."""

    def __post_init__(self) -> None:
        if self.device not in get_args(Device):
            raise DienError(f"There is no device {self.device!r}. Choose auto, cpu or cuda.")
        if self.engine not in get_args(EngineChoice):
            raise DienError(f"There is no engine {self.engine!r}. Choose auto or onnxruntime.")

    @property
    def requires_gpu(self) -> bool:
        return self.device == "cuda"

    def count_gpus(self) -> int:
        """The number of visible GPUs, or 0 if the CPU was asked for."""
        gpus = 0 if self.device == "cpu" else gpu_count()
        if not gpus and self.requires_gpu:
            raise DienError(
                "No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
                "or use --device cpu."
            )
        if not gpus and self.device == "auto":
            _log.info("Scoring on the CPU: no NVIDIA GPU is visible.")
        return gpus

    def open_on_gpus(self, graph: Graph) -> list[Compute]:
        """The graph on each visible GPU. Empty if the CPU is to score."""
        return [self._open_on_gpu(graph, gpu) for gpu in range(self.count_gpus())]

    def _open_on_gpu(self, graph: Graph, gpu: int) -> Compute:
        fix = (
            "It needs the `cuda` extra, NVIDIA driver 580 or newer, and one of the cards in "
            "docs/gpu.md, which also helps with an older driver. Install them, or use --device cpu."
        )
        if _CUDA not in ort.get_available_providers():
            raise DienError(f"This build of ONNX Runtime has no CUDA provider. {fix}")
        with redirect_stdout(None):  # it prints a line for each library that it cannot find
            ort.preload_dlls()
        ort.set_default_logger_severity(_FATAL_ONLY)  # we report a failure ourselves, once

        def open_part(part: bytes, memory: int) -> Part:
            share = memory * self.gpu_bytes // Hardware.gpu_bytes
            limit = share + len(part)  # its weights count too
            settings = {"device_id": gpu, "use_tf32": int(self.allow_tf32), "gpu_mem_limit": limit}
            try:
                session = open_session(part, [(_CUDA, settings)])
            except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
                cause = " ".join(str(error).split())
                raise DienError(f"ONNX Runtime could not start CUDA: {cause}. {fix}") from error
            # Without its libraries, ONNX Runtime only logs and carries on with the CPU.
            if session.get_providers()[0] != _CUDA:
                raise DienError(f"ONNX Runtime could not load CUDA and cuDNN. {fix}")
            return Part(session)

        parts = [open_part(graph.interest, _INTEREST_BYTES)] if graph.interest else []
        parts.append(open_part(graph.whole, _WHOLE_BYTES))
        compute = _computing(parts, _uploaded(graph.tables, gpu))
        _log.info("Scoring on GPU %d.", gpu)
        return compute


class Part:
    """A part of a graph, which takes the inputs that it needs from the values at hand."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self.inputs = [each.name for each in session.get_inputs()]
        self.outputs = [each.name for each in session.get_outputs()]

    def __call__(self, values: Mapping[str, Any], outputs: Sequence[str] = ()) -> Arrays:
        outputs = outputs or self.outputs
        results = self._session.run(outputs, {name: values[name] for name in self.inputs})
        return dict(zip(outputs, results, strict=True))


def open_on_cpu(graph: Graph) -> Compute:
    parts = [Part(open_session(part)) for part in (graph.interest, graph.whole) if part]
    return _computing(parts, graph.tables)


def _computing(parts: Sequence[Part], tables: Mapping[str, Any]) -> Compute:
    """An output comes from the first of the parts that has it."""

    def compute(output: str, inputs: Arrays) -> Floats:
        part = next(part for part in parts if output in part.outputs)
        return part({**tables, **inputs}, [output])[output]

    return compute


def _uploaded(tables: Arrays, gpu: int) -> dict[str, ort.OrtValue]:
    try:
        return {
            name: ort.OrtValue.ortvalue_from_numpy(x, "cuda", gpu) for name, x in tables.items()
        }
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
        size, cause = sum(x.nbytes for x in tables.values()), " ".join(str(error).split())
        raise DienError(
            f"GPU {gpu} did not take {size / 1e9:.1f} GB of embeddings: {cause}. Stop what else "
            "runs on it, export with --precision fp16, or use --device cpu."
        ) from error


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_count() -> int:
    """Ask the driver, since ONNX Runtime lists CUDA as available even without one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def open_session(
    graph: bytes, providers: Sequence[Any] = ("CPUExecutionProvider",)
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    # The operators are too small to split over threads, so each core runs calls of its own.
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A session that is given bytes keeps them, which is a second copy of its weights.
    with tempfile.TemporaryDirectory(prefix="dien-graph-") as folder:
        (file := Path(folder, "model.onnx")).write_bytes(graph)
        return ort.InferenceSession(
            file, options, providers, enable_fallback=False, disabled_optimizers=_SKIPPED_OPTIMIZERS
        )
