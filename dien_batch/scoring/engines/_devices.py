"""ONNX Runtime sessions, on the device that was asked for and never silently on another."""

import ctypes
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import onnxruntime as ort

from dien_batch._errors import DienError

Device = Literal["auto", "cpu", "cuda"]
EngineChoice = Literal["auto", "onnxruntime"]
_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """What the user asked to score on."""

    device: Device = "auto"
    allow_tf32: bool = False
    """TF32 keeps 10 bits of each factor, far too few to stay within 1e-5 of PyTorch."""
    engine: EngineChoice = "auto"
    """What runs a bundle on a CPU."""

    def __post_init__(self) -> None:
        if self.device not in get_args(Device):
            raise DienError(f"There is no device {self.device!r}. Choose auto, cpu or cuda.")
        if self.engine not in get_args(EngineChoice):
            raise DienError(f"There is no engine {self.engine!r}. Choose auto or onnxruntime.")

    @property
    def requires_gpu(self) -> bool:
        return self.device == "cuda"

    def open_gpu_sessions(self, graph: bytes) -> list[ort.InferenceSession]:
        """One session for each visible GPU; none if the CPU is to score."""
        gpus = 0 if self.device == "cpu" else gpu_count()
        if gpus:
            try:
                return [self._open_on_gpu(graph, gpu) for gpu in range(gpus)]
            except DienError as error:
                if self.requires_gpu:
                    raise
                _log.warning("Scoring on the CPU. %s", error)
        elif self.requires_gpu:
            raise DienError(
                "No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
                "or use --device cpu."
            )
        elif self.device == "auto":
            _log.info("Scoring on the CPU: no NVIDIA GPU is visible.")
        return []

    def _open_on_gpu(self, graph: bytes, gpu: int) -> ort.InferenceSession:
        fix = (
            "It needs the `cuda` extra, NVIDIA driver 580 or newer, and a T4 or a later card. "
            "Install them, or use --device cpu. For an older driver, see docs/gpu.md."
        )
        if _CUDA not in ort.get_available_providers():
            raise DienError(f"This build of ONNX Runtime has no CUDA provider. {fix}")
        with redirect_stdout(None):  # it prints a line for each library that it cannot find
            ort.preload_dlls()
        ort.set_default_logger_severity(_FATAL_ONLY)  # we report a failure ourselves, once
        providers = [(_CUDA, {"device_id": gpu, "use_tf32": int(self.allow_tf32)})]
        try:
            session = _open(graph, providers)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            cause = " ".join(str(error).split())
            raise DienError(f"ONNX Runtime could not start CUDA: {cause}. {fix}") from error
        # Without its libraries, ONNX Runtime only logs and carries on with the CPU.
        if session.get_providers()[0] != _CUDA:
            raise DienError(f"ONNX Runtime could not load CUDA and cuDNN. {fix}")
        _log.info("Scoring on GPU %d.", gpu)
        return session


def open_on_cpu(graph: bytes) -> ort.InferenceSession:
    return _open(graph, ["CPUExecutionProvider"])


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


def _open(graph: bytes, providers: Sequence[Any]) -> ort.InferenceSession:
    options = ort.SessionOptions()
    # The operators are too small to share out, so cores are used by one call on each.
    options.intra_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    # A session that is given bytes keeps them, which is a second copy of the embeddings.
    with tempfile.TemporaryDirectory(prefix="dien-graph-") as folder:
        (file := Path(folder, "model.onnx")).write_bytes(graph)
        return ort.InferenceSession(file, options, providers, enable_fallback=False)
