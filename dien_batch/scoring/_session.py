"""ONNX Runtime sessions, on the device that was asked for and never silently on another."""

import ctypes
import logging
import sys
from collections.abc import Mapping
from typing import Literal

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from dien_batch._errors import DienError
from dien_batch.scoring._bundle import Bundle
from dien_batch.tables._vocabulary import Indices

Device = Literal["auto", "cpu", "cuda"]
_CUDA = "CUDAExecutionProvider"
# A call should fit the cache of a CPU core, and fill a GPU.
_MAX_CELLS = {"cpu": 1600, "cuda": 65_536}
_log = logging.getLogger(__name__)


class OnnxModel:
    """A bundle that is ready to score. Any number of threads may use it at once."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self._session = open_session(bundle.graph, device)
        self.device = "cuda" if self._session.get_providers()[0] == _CUDA else "cpu"
        self.max_cells = _MAX_CELLS[self.device]
        self.encoders = bundle.encoders

    def compute(self, output: str, inputs: Mapping[str, Indices]) -> NDArray[np.float32]:
        return self._session.run([output], inputs)[0]


def open_session(graph: bytes, device: Device) -> ort.InferenceSession:
    options = ort.SessionOptions()
    # The operators are too small to share out, so cores are used by one call on each.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if device == "cuda" or (device == "auto" and _gpu_count()):
        try:
            return _open_on_cuda(graph, options)
        except DienError as error:
            if device == "cuda":
                raise
            _log.warning("Scoring on the CPU. %s", error)
    return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _open_on_cuda(graph: bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    if not _gpu_count():
        raise DienError(
            "No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "or use --device cpu."
        )
    fix = "Install the `cuda` extra and NVIDIA driver 580 or newer, or use --device cpu."
    if _CUDA not in ort.get_available_providers():
        raise DienError(f"This build of ONNX Runtime has no CUDA provider. {fix}")
    ort.preload_dlls()
    # TF32 keeps 10 bits of each factor, far too few to stay within the export's tolerance.
    providers = [(_CUDA, {"use_tf32": 0})]
    try:
        session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
        raise DienError(f"ONNX Runtime could not start CUDA: {error}. {fix}") from error
    # Without its libraries, ONNX Runtime only logs and carries on with the CPU.
    if session.get_providers()[0] != _CUDA:
        raise DienError(f"ONNX Runtime could not load its CUDA libraries. {fix}")
    return session


def _gpu_count() -> int:
    """Ask the driver, since ONNX Runtime lists CUDA as available even without one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
