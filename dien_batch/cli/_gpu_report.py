"""The checks and measurements of `check-gpu`. The *feed* is all of scoring except the model."""

import logging
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import torch

import dien_batch
from dien_batch._storage import Location
from dien_batch.runs import Run
from dien_batch.scoring import (
    Bundle,
    Cohort,
    DryRunEngine,
    Engine,
    Hardware,
    Options,
    Precision,
    Scores,
    cpu_cores,
    open_engine,
)
from dien_batch.tables import Arrays, Encoders, random_inputs

_ITEMS, _STEPS, _CANDIDATES = 2000, 50, 100
_USERS = 2000  # in the tables that measure the feed


def report(has_gpu: bool, seconds: float) -> Iterator[tuple[str, str]]:
    """Yield each line's name and text as soon as it is known. A fault raises a `DienError`."""
    logging.getLogger("dien_batch").setLevel(logging.ERROR)  # hides the log of training
    yield "versions", f"onnxruntime {onnxruntime.__version__}, torch {torch.__version__}"
    if has_gpu:
        yield "driver", f"ok, and sees {Hardware('cuda').count_gpus()}: {_describe_gpus()}"
    with tempfile.TemporaryDirectory(prefix="dien-check-") as work:
        run = Path(work, "run")
        dien_batch.train(_events(100, 10), run, items=_items(), epochs=1, device="cpu")
        trained = Run.load(Location.parse(run))
        bundle, half = _exported(run, "fp32"), _exported(run, "fp16")

    yield "rows a second", f"at {_STEPS} events and {_CANDIDATES} candidates a user"
    gpu_rate = 0.0
    if has_gpu:
        gpu_rate = _model_rate(open_engine(bundle, Hardware("cuda")), seconds)
        yield "  GPU, fp32", f"{gpu_rate:>12,.0f}  the install and the probe rows are ok"
        for name, each, tf32 in [("TF32", bundle, True), ("fp16", half, False)]:
            rate = _model_rate(open_engine(each, Hardware("cuda", tf32)), seconds)
            yield f"  GPU, {name}", f"{rate:>12,.0f}  the probe rows are ok"
    device = "cuda" if has_gpu and torch.cuda.is_available() else "cpu"
    yield f"  PyTorch, {device}", f"{_pytorch_rate(trained, device, seconds):>12,.0f}"
    engine = open_engine(bundle, Hardware("cpu"))
    yield f"  CPU, {engine.name}", f"{_model_rate(engine, seconds):>12,.0f}  on {cpu_cores()} cores"

    feed, cores = _feed_rate(bundle, seconds)
    yield "  the feed alone", f"{feed:>12,.0f}  from one process, with {cores:.1f} cores busy"
    if (ratio := gpu_rate / feed) > 1:
        needs = f"{math.ceil(ratio)} processes and {math.ceil(ratio * cores)} cores"
        yield "limit", f"the feed. Keeping up with the GPU takes about {needs}; see docs/gpu.md."
    elif has_gpu:
        yield "limit", "the GPU. One process can feed it."


def _describe_gpus() -> str:
    query = "--query-gpu=name,compute_cap,memory.total,driver_version"
    try:
        lines = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return "nvidia-smi gives no details"
    return "; ".join(lines.splitlines())


def _exported(run: Path, precision: Precision) -> Bundle:
    dien_batch.export(run, run.with_name(precision), precision=precision)
    return Bundle.load(Location.parse(run.with_name(precision)))


def _items() -> pa.Table:
    return pa.table({"item_id": _ids(np.arange(_ITEMS)), "category": np.arange(_ITEMS) % 20})


def _events(users: int, per_user: int) -> pa.Table:
    """Shuffled events. A user's items all differ, since duplicate rows are scored only once."""
    rows = np.random.default_rng(0).permutation(users * per_user)
    times = np.datetime64("2024-01-01", "s") + 3600 * (rows % per_user)
    ids = {"user_id": _ids(rows // per_user), "item_id": _ids(rows * 7 % _ITEMS)}
    return pa.table(ids | {"timestamp": times})


def _ids(numbers: np.ndarray) -> pa.Array:
    return pa.array(np.char.mod("id-%08d", numbers))


def _inputs(encoders: Encoders, users: int) -> Arrays:
    inputs = random_inputs(encoders.inputs, users, _STEPS, _CANDIDATES, np.random.default_rng(0))
    return inputs | {"lengths": np.full(users, _STEPS)}


def _model_rate(engine: Engine, seconds: float) -> float:
    """Rows per second at the engine's own batch size, including copies to and from the GPU."""
    users = engine.cells_of_a_call(_STEPS) // _CANDIDATES // engine.lanes * engine.lanes
    call = partial(engine.compute, "scores", _inputs(engine.encoders, users))
    return users * _CANDIDATES * _calls_per_second(call, seconds, cpu_cores())


def _pytorch_rate(run: Run, device: str, seconds: float) -> float:
    users = 655 if device == "cuda" else 40  # the batch size that suits each device
    model, inputs = run.model.to(device), _inputs(run.encoders, users)

    @torch.inference_mode()
    def call() -> None:
        model(**{name: torch.from_numpy(x).to(device) for name, x in inputs.items()})[0].cpu()

    return users * _CANDIDATES * _calls_per_second(call, seconds, threads=1)


def _feed_rate(bundle: Bundle, seconds: float) -> tuple[float, float]:
    """Rows per second with an engine that returns at once, and how many cores that keeps busy."""
    engine = DryRunEngine(bundle.encoders, bundle.retriever)
    histories = _events(_USERS, _STEPS)
    candidates = _events(_USERS, _CANDIDATES).drop_columns("timestamp")

    def call() -> None:
        Scores.collect(engine, Cohort(bundle.encoders, Options(), histories, None), [candidates])

    wall, cpu = time.perf_counter(), time.process_time()
    rate = len(candidates) * _calls_per_second(call, seconds, cpu_cores())
    return rate, (time.process_time() - cpu) / (time.perf_counter() - wall)


def _calls_per_second(call: Callable[[], object], seconds: float, threads: int) -> float:
    def repeat(_: int) -> float:
        call()  # to warm up
        started, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - started < seconds:
            call()
            calls += 1
        return calls / (time.perf_counter() - started)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(repeat, range(threads)))
