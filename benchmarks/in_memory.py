"""Rates with the inputs already in memory, from one single-threaded process on each core."""

import multiprocessing
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import torch

from dien_batch._storage import Location
from dien_batch.scoring import Bundle, Engine, EngineChoice, Hardware, open_engine
from dien_batch.tables import pack_grids, random_inputs

from loads import Load
from peers import PEERS, Batch, Call

CORES = len(os.sched_getaffinity(0))
_AVX2 = {"DIEN_BATCH_VECTORS": "avx2", "OPENBLAS_CORETYPE": "Haswell"}
_PRODUCT = """<ir_version: 8, opset_import: ["": 17]>
product (float[n, n] x) => (float[n, n] y) { y = MatMul(x, weight) }"""
_start_together: Any = None


class Cores:
    """A pool with one process for each core, whose measurements start together."""

    def __init__(self, avx2: bool = False) -> None:
        """With `avx2`, our kernels and NumPy leave AVX-512 unused. ONNX Runtime has no switch."""
        self.libraries = ("numpy",) if avx2 else ("numpy", "torch", "onnxruntime")
        context = multiprocessing.get_context("spawn")
        with patch.dict(os.environ, _AVX2 if avx2 else {}, OPENBLAS_NUM_THREADS="1"):
            self._pool = context.Pool(CORES, _start, [context.Barrier(CORES)])

    def rate(
        self,
        prepare: Callable[..., tuple[Call, float]],
        *arguments: Any,
        seconds: float = 2,
        alone: bool = False,
    ) -> float:
        """Work per second, where `prepare(*arguments)` gives a call and the work that it does."""
        tasks = [(prepare, arguments, seconds, core == 0 or not alone) for core in range(CORES)]
        return sum(self._pool.starmap(_measure, tasks, chunksize=1))


def peer(name: str, load: Load, rows: int) -> tuple[Call, float]:
    """Where histories differ in length, each batch is of like ones, and padded only to those."""
    lengths = np.sort(
        np.minimum(load.history_lengths(rows * (8 if load.lengths else 1)), load.steps)
    )
    batches = np.split(lengths, len(lengths) // rows)
    calls = [PEERS[name](Batch.random(batch, int(batch.max()))) for batch in batches]
    return lambda: [call() for call in calls], len(lengths)


def graph(bundle: Path, load: Load, choice: EngineChoice = "auto") -> tuple[Call, float]:
    """Our model on the grids that the job would make, for a sample of the load's users."""
    engine, rng = _engine(bundle, choice), np.random.default_rng(0)
    users = 1024 if load.lengths else int(np.clip(9600 // load.candidates, 32, 1200)) // 32 * 32
    owners = np.repeat(np.arange(users), load.candidates)
    lengths = np.minimum(load.history_lengths(users), load.steps)[owners]
    grids = []
    for cells in pack_grids(owners, lengths, engine.max_cells, lanes=engine.lanes):
        shape = len(cells), lengths[cells].max(), cells.shape[1]
        inputs = random_inputs(engine.encoders.inputs, *shape, rng)
        grids.append(inputs | {"lengths": lengths[cells[:, 0]]})
    return lambda: [engine.compute("scores", inputs) for inputs in grids], len(owners)


def matrix_product(library: str) -> tuple[Call, float]:
    """Its work is in FLOPs."""
    square, flops = torch.rand(1024, 1024), 2 * 1024**3
    factor = square if library == "torch" else square.numpy()
    if library != "onnxruntime":
        return lambda: factor @ factor, flops
    model, options = onnx.parser.parse_model(_PRODUCT), onnxruntime.SessionOptions()
    model.graph.initializer.append(onnx.numpy_helper.from_array(square.numpy(), "weight"))
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": factor}), flops


def limit(cores: Cores, load: Load) -> float:
    """Rows a second, if all time went into matrix products at the best library's rate.

    A library that does not know the CPU uses older instructions, and reaches half the rate.
    """
    return max(cores.rate(matrix_product, x) for x in cores.libraries) / _matrix_flops(load)


def _matrix_flops(load: Load) -> float:
    """That the kernel does for one row of the paper preset, with a user's share done once."""
    width, head = 36, 72 * 200 + 200 * 80 + 80
    of_inputs = load.steps * 3 * width**2
    of_states = (load.steps - 1) * 3 * width**2  # a GRU's first state is zero
    per_user = 2 * of_inputs + of_states  # the extractor, and the AUGRU's inputs
    per_row = width**2 + load.steps * width + of_states + head  # attention, the AUGRU, the head
    return 2 * (per_row + per_user / load.candidates)


@cache
def _engine(bundle: Path, choice: EngineChoice) -> Engine:
    return open_engine(Bundle.load(Location.parse(bundle)), Hardware("cpu", engine=choice))


def _start(barrier: Any) -> None:
    global _start_together
    _start_together = barrier
    torch.set_num_threads(1)


def _measure(
    prepare: Callable[..., tuple[Call, float]],
    arguments: tuple[Any, ...],
    seconds: float,
    active: bool,
) -> float:
    call, work = prepare(*arguments)
    call()
    _start_together.wait()
    started, calls = time.perf_counter(), 0
    while active and time.perf_counter() - started < seconds:
        call()
        calls += 1
    return calls * work / (time.perf_counter() - started)
