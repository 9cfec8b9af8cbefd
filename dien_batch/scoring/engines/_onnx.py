"""ONNX Runtime on the CPU or on GPUs. Each is checked on the probe rows first."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from dien_batch._errors import DienError
from dien_batch.scoring.bundle._bundle import TOLERANCES, Bundle
from dien_batch.scoring.bundle._probes import Compute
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
_CALLS_BEFORE_GROWING = 100
_OUT_OF_MEMORY = re.compile(
    "failed to allocate memory|out of memory|_alloc_failed|is smaller than requested bytes",
    re.IGNORECASE,
)
_log = logging.getLogger(__name__)


class CpuEngine(Engine):
    """Each call runs on the calling thread, and is small enough for one core's cache."""

    name = "onnxruntime"
    max_cells = 1200

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.encoders, bundle.retriever)
        self._compute = open_on_cpu(bundle.graph)
        bundle.probes.check(self.compute, self.device, TOLERANCES[bundle.manifest.precision])

    def compute(self, output: str, inputs: Arrays) -> Floats:
        return self._compute(output, inputs)


class GpuEngine(Engine):
    """Each call goes to whichever GPU is free. Calls are few and large: padding costs little."""

    name = "onnxruntime"
    device = "cuda"
    # Bundles of format version 1 have a BatchNormalization, which cuDNN refuses from 65,536 rows.
    max_cells = 65_535
    max_cell_steps = 2**22
    user_cells = 32
    width_ratio = 2.5

    def __init__(self, bundle: Bundle, gpus: Sequence[Compute], allow_tf32: bool) -> None:
        super().__init__(bundle.encoders, bundle.retriever)
        # TF32 has the mantissa of fp16.
        tolerance = TOLERANCES["fp16" if allow_tf32 else bundle.manifest.precision]
        self._free: SimpleQueue[Compute] = SimpleQueue()
        self._good_calls, self._fewest_cells = 0, self.max_cells
        for gpu in gpus:  # one at a time, so that each is the one that is checked
            self._free.put(gpu)
            bundle.probes.check(self.compute, self.device, tolerance)
            # Some faults show only in a large call, and should show before any work is done. This
            # one has both the most rows and the most users, and so also finds what memory holds.
            users = self.users_of_a_call(self.cells_of_a_call(self.encoders.spec.max_history))
            largest = bundle.probes.repeated(self.encoders, users, self.user_cells)
            largest.check(self.compute, f"{self.device}, in a call of full size", tolerance)
            self._free.get()
        for gpu in list(gpus) * _CALLS_PER_GPU:
            self._free.put(gpu)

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
        gpu = self._free.get()
        try:
            result = gpu(output, inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            if not _OUT_OF_MEMORY.search(str(error)):
                (users, steps), cause = inputs["history"].shape, " ".join(str(error).split())
                raise DienError(
                    f"The GPU failed on a call of {users:,} users, {steps:,} steps and "
                    f"{inputs['candidates'].size:,} rows: {cause}. Check `nvidia-smi` and the "
                    "driver, or use --device cpu."
                ) from error
        else:
            self._grow_in_time()
            return result
        finally:
            self._free.put(gpu)
        return self._compute_in_halves(output, inputs)

    def _grow_in_time(self) -> None:
        """A shortage may pass, as when another call or another process had the memory."""
        self._good_calls += 1
        if self._good_calls >= _CALLS_BEFORE_GROWING:
            self._good_calls, self.max_cells = 0, min(2 * self.max_cells, GpuEngine.max_cells)

    def _compute_in_halves(self, output: str, inputs: Arrays) -> Floats:
        users, candidates = inputs["candidates"].shape
        if users * candidates == 1:
            raise DienError(
                "The GPU has no memory left for even one row. Stop what else runs on it, "
                "or use --device cpu."
            )
        half = max(users * max(candidates, self.user_cells) // 2, _MIN_CELLS)
        self._good_calls, self.max_cells = 0, min(self.max_cells, half)
        if self.max_cells < self._fewest_cells:
            self._fewest_cells = self.max_cells
            _log.info(f"To fit the GPU's memory, calls now have {self.max_cells:,} rows.")

        axis, name = (0, USERS) if users > 1 else (1, CANDIDATES)
        halves = split_inputs(self.encoders.inputs, inputs, name)
        return np.concatenate([self.compute(output, each) for each in halves], axis)
