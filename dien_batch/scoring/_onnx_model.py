"""A bundle that is ready to score, and has proved on its probe rows that it scores right."""

import logging
import re
from collections.abc import Mapping
from queue import SimpleQueue

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from dien_batch._errors import DienError
from dien_batch.scoring._bundle import TOLERANCES, Bundle
from dien_batch.scoring._devices import Hardware
from dien_batch.scoring._probes import largest_difference
from dien_batch.tables._vocabulary import Indices

# A call should fit the cache of a CPU core, and fill a GPU.
MAX_CELLS = {"cpu": 1200, "cuda": 131_072}
_MIN_CELLS = 1024
# One call copies while another computes. More would only take memory.
_CALLS_PER_GPU = 2
_OUT_OF_MEMORY = re.compile("failed to allocate memory|out of memory|_alloc_failed", re.IGNORECASE)
_log = logging.getLogger(__name__)


class OnnxModel:
    """Any number of threads may use it at once. Each call goes to whichever GPU is free."""

    def __init__(self, bundle: Bundle, hardware: Hardware) -> None:
        self.device, self._sessions = hardware.open_sessions(bundle.graph)
        self.max_cells = MAX_CELLS[self.device]
        self.encoders = bundle.encoders
        self._free: SimpleQueue[ort.InferenceSession] = SimpleQueue()
        for session in self._sessions * _CALLS_PER_GPU:
            self._free.put(session)

        # TF32 has the mantissa of fp16.
        rounded = hardware.allow_tf32 and self.device == "cuda"
        for session in self._sessions:
            self._probe(
                session, bundle, TOLERANCES["fp16" if rounded else bundle.manifest.precision]
            )

    def compute(self, output: str, inputs: Mapping[str, Indices]) -> NDArray[np.float32]:
        if self.device == "cpu":
            return self._sessions[0].run([output], inputs)[0]
        session = self._free.get()
        try:
            return session.run([output], inputs)[0]
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            if not _OUT_OF_MEMORY.search(str(error)):
                raise
        finally:
            self._free.put(session)
        return self._compute_in_halves(output, inputs)

    def _compute_in_halves(self, output: str, inputs: Mapping[str, Indices]) -> NDArray[np.float32]:
        users, candidates = inputs["candidates"].shape
        if users * candidates == 1:
            raise DienError(
                "The GPU has no memory left for even one row. Stop what else runs on it, "
                "or use --device cpu."
            )
        # By half, and not to this call's size: a small call can fail because of a large one.
        if self.max_cells > _MIN_CELLS and self.max_cells >= users * candidates:
            self.max_cells //= 2
            _log.warning(f"The GPU ran out of memory; calls now have {self.max_cells:,} rows.")

        axis, names = (
            (0, inputs.keys()) if users > 1 else (1, inputs.keys() & {"candidates", "context"})
        )
        halves = (
            {**inputs, **{name: np.array_split(inputs[name], 2, axis)[half] for name in names}}
            for half in (0, 1)
        )
        return np.concatenate([self.compute(output, half) for half in halves], axis)

    def _probe(self, session: ort.InferenceSession, bundle: Bundle, tolerance: float) -> None:
        fix = "Check this machine's driver and onnxruntime version, or try another --device."
        try:
            scores = session.run(["scores"], bundle.probes.inputs)[0]
        except Exception as error:
            cause = " ".join(str(error).split())
            raise DienError(f"The bundle does not run on {self.device}: {cause}. {fix}") from error
        difference = largest_difference(scores, bundle.probes.scores)
        if difference > tolerance:
            raise DienError(
                f"On {self.device}, the bundle's probe rows differ from PyTorch's scores by "
                f"{difference:.1e}, more than {tolerance:.0e}, so nothing was scored. {fix}"
            )
