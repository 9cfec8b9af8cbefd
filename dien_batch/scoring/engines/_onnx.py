"""A bundle on ONNX Runtime, once it has proved on its probe rows that it scores right."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import onnxruntime as ort

from dien_batch._errors import DienError
from dien_batch.scoring.bundle._bundle import TOLERANCES, Bundle
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.engines._devices import open_on_cpu
from dien_batch.tables import (
    CANDIDATES,
    USERS,
    Arrays,
    Floats,
    Histories,
    Indices,
    Rows,
    split_inputs,
)

_MIN_CELLS = 1024
# One call copies while another computes. More would only take memory.
_CALLS_PER_GPU = 2
_OUT_OF_MEMORY = re.compile("failed to allocate memory|out of memory|_alloc_failed", re.IGNORECASE)
_log = logging.getLogger(__name__)


class CpuEngine(Engine):
    """Each call runs on the calling thread, and is small enough for one core's cache."""

    name = "onnxruntime"
    max_cells = 1200

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.encoders, bundle.retriever)
        self._session = open_on_cpu(bundle.graph)
        bundle.probes.check(self.compute, self.device, TOLERANCES[bundle.manifest.precision])

    def compute(self, output: str, inputs: Arrays) -> Floats:
        return self._session.run([output], inputs)[0]


class GpuEngine(Engine):
    """Each call goes to whichever GPU is free. Calls are few and large: padding costs little."""

    name = "onnxruntime"
    device = "cuda"
    # Bundles of format version 1 have a BatchNormalization, which cuDNN refuses from 65,536 rows.
    max_cells = 65_535
    # CUDA kernels count elements in 32 bits, which then hold up to 511 numbers for each.
    max_cell_steps = 2**22
    width_ratio = 2.5

    def __init__(
        self, bundle: Bundle, sessions: Sequence[ort.InferenceSession], allow_tf32: bool
    ) -> None:
        super().__init__(bundle.encoders, bundle.retriever)
        # TF32 has the mantissa of fp16.
        tolerance = TOLERANCES["fp16" if allow_tf32 else bundle.manifest.precision]
        self._free: SimpleQueue[ort.InferenceSession] = SimpleQueue()
        for session in sessions:  # one at a time, so that each is the one that is checked
            self._free.put(session)
            bundle.probes.check(self.compute, self.device, tolerance)
            # Some faults show only in a large call, and should show before any work is done.
            full_size = bundle.probes.repeated(self.cells_of_a_call(self.encoders.max_history))
            full_size.check(self.compute, f"{self.device}, in a call of full size", tolerance)
            self._free.get()
        for session in list(sessions) * _CALLS_PER_GPU:
            self._free.put(session)

    def run(
        self, output: str, rows: Rows, histories: Histories
    ) -> Iterator[tuple[Indices, Floats]]:
        """The next grid is prepared while the GPU works on this one."""
        with ThreadPoolExecutor(1) as gpu:
            started = (
                (grid, gpu.submit(self.compute, output, inputs))
                for grid, inputs in self._calls(rows, histories)
            )
            running = next(started, None)
            while running:
                grid, result = running
                running = next(started, None)
                yield grid, result.result()

    def compute(self, output: str, inputs: Arrays) -> Floats:
        session = self._free.get()
        try:
            return session.run([output], inputs)[0]
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            if not _OUT_OF_MEMORY.search(str(error)):
                (users, steps), cause = inputs["history"].shape, " ".join(str(error).split())
                raise DienError(
                    f"The GPU failed on a call of {users:,} users, {steps:,} steps and "
                    f"{inputs['candidates'].size:,} rows: {cause}. Check `nvidia-smi` and the "
                    "driver, or use --device cpu."
                ) from error
        finally:
            self._free.put(session)
        return self._compute_in_halves(output, inputs)

    def _compute_in_halves(self, output: str, inputs: Arrays) -> Floats:
        users, candidates = inputs["candidates"].shape
        if users * candidates == 1:
            raise DienError(
                "The GPU has no memory left for even one row. Stop what else runs on it, "
                "or use --device cpu."
            )
        # Halve the limit, and do not set it to this call's size: a small call can fail because
        # another thread's large one holds the memory.
        cells = self.cells_of_a_call(inputs["history"].shape[1])
        if cells > _MIN_CELLS and cells >= users * candidates:
            self.max_cells = max(cells // 2, _MIN_CELLS)
            _log.warning(f"The GPU ran out of memory; calls now have {self.max_cells:,} rows.")

        axis, name = (0, USERS) if users > 1 else (1, CANDIDATES)
        halves = split_inputs(self.encoders.inputs, inputs, name)
        return np.concatenate([self.compute(output, half) for half in halves], axis)
