"""The peers of the scoring job: other DIENs, at the paper preset's size or a little below it.

A peer is a function of a batch size. It returns a call that scores one such batch, which is already
encoded and in memory.
"""

import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from benchmarks.generated import CATEGORIES, ITEMS, STEPS
from benchmarks.measuring import print_progress, work_folder

Call = Callable[[], object]
_WIDTH = 18  # of each field's embedding
_BATCH_SIZES = 50, 200, 800
_TRIAL_SECONDS, _MEASURED_SECONDS = 0.5, 3
_MAX_WAIT_SECONDS = 120  # for the other processes to build their models
_barrier: Any = None  # in each process of a `PeerPool`


class PeerPool(ProcessPoolExecutor):
    """One single-threaded process for each core. All of them run the same peer at the same time."""

    def __init__(self) -> None:
        self._cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
        barrier = context.Barrier(self._cores, timeout=_MAX_WAIT_SECONDS)
        super().__init__(self._cores, context, _start_process, (barrier,))

    def best_batch_size(self, peer: str) -> int:
        if not find_spec(peer.replace("-", "_")):
            raise click.ClickException(
                f"{peer} is not installed. Run `make benchmark`, or choose others with --peer."
            )
        print_progress(f"Choosing the batch size of {peer}")
        return max(_BATCH_SIZES, key=lambda rows: self.rate(peer, rows, _TRIAL_SECONDS))

    def rate(self, peer: str, rows: int, seconds: float = _MEASURED_SECONDS) -> float:
        """Rows a second on all cores together, in batches of `rows`."""
        with patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
            tasks = [self.submit(_measure, peer, rows, seconds) for _ in range(self._cores)]
        return sum(task.result() for task in tasks)


def _start_process(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _measure(peer: str, rows: int, seconds: float) -> float:
    call = PEERS[peer](rows)
    call()  # to warm up
    _barrier.wait()
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        call()
        calls += 1
    return calls * rows / (time.perf_counter() - started)


def _random_batch(rows: int) -> dict[str, np.ndarray]:
    """One row for each candidate. The histories are [rows, STEPS], and the others [rows]."""
    rng = np.random.default_rng(0)
    history, targets = rng.integers(1, ITEMS, (rows, STEPS)), rng.integers(1, ITEMS, rows)
    return {
        "user": np.ones_like(targets),
        "item": targets,
        "category": targets % CATEGORIES + 1,
        "hist_item": history,
        "hist_category": history % CATEGORIES + 1,
    }


@cache
def _openvino(rows: int) -> Call:
    import openvino as ov

    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # or the processes would all take the first core
    }
    model = ov.compile_model(_openvino_graph(rows), "CPU", settings)
    nodes = model.get_runtime_model().get_ordered_ops()
    if [node.get_rt_info()["layerType"].astype(str) for node in nodes].count("RNNSeq") != 2:
        raise RuntimeError("OpenVINO did not fuse both recurrences, so its rate would be unfair.")
    request, batch = model.create_infer_request(), _random_batch(rows)
    inputs = [batch[name].astype(np.int32) for name in ("hist_item", "item")]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


def _openvino_graph(rows: int) -> Any:
    """OpenVINO has no DIEN, but it fuses the AUGRU of the authors' code where that is unrolled.

    This graph has bilinear attention, no padding mask, and ReLU for Dice, all of which favor it.
    """
    import openvino as ov
    from openvino import opset13 as op

    width, rng = 2 * _WIDTH, np.random.default_rng(0)

    def weight(*shape: int) -> Any:
        return op.constant(rng.normal(0, 0.2, shape).astype(np.float32))

    def layer(inputs: int, outputs: int) -> Callable[[Any], Any]:
        matrix, bias = weight(inputs, outputs), weight(1, outputs)
        return lambda x: op.add(op.matmul(x, matrix, False, False), bias)

    inputs = op.parameter([rows, STEPS], np.int32), op.parameter([rows], np.int32)
    table, one = weight(ITEMS + 1, width), op.constant(np.ones(1, np.float32))
    behaviors, target = (op.gather(table, items, 0) for items in inputs)
    h = op.constant(np.zeros((rows, width), np.float32))
    of_gru = weight(1, 3 * width, width), weight(1, 3 * width, width), weight(1, 3 * width)
    lengths = op.constant(np.full(rows, STEPS, np.int32))
    extractor = op.gru_sequence(behaviors, op.unsqueeze(h, 1), lengths, *of_gru, width, "forward")
    interests = op.squeeze(extractor.output(0), 1)  # [rows, STEPS, width]
    query = op.unsqueeze(op.matmul(target, weight(width, width), False, False), 2)
    attention = op.softmax(op.matmul(interests, query, False, False), 1)  # [rows, STEPS, 1]

    gates, proposal = layer(2 * width, 2 * width), layer(2 * width, width)
    by_step = [op.split(each, 1, STEPS).outputs() for each in (interests, attention)]
    for x, a in ([op.squeeze(each, 1) for each in pair] for pair in zip(*by_step, strict=True)):
        r, u = op.split(op.sigmoid(gates(op.concat([x, h], 1))), 1, 2).outputs()
        c = op.tanh(proposal(op.concat([x, op.multiply(r, h)], 1)))
        kept = op.multiply(op.subtract(one, a), u)
        h = op.add(op.multiply(kept, h), op.multiply(op.subtract(one, kept), c))
    hidden = op.relu(layer(2 * width, 200)(op.concat([h, target], 1)))
    scores = op.sigmoid(layer(80, 1)(op.relu(layer(200, 80)(hidden))))
    return ov.Model([scores], list(inputs))


def rechub_dien(items: int, categories: int) -> Any:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIEN

    sizes = {"item": items, "category": categories}

    def sequences(prefix: str) -> list[SequenceFeature]:
        return [
            SequenceFeature(prefix + name, size, _WIDTH, "concat", shared_with=name, padding_idx=0)
            for name, size in sizes.items()
        ]

    targets = [SparseFeature(name, size, _WIDTH, padding_idx=0) for name, size in sizes.items()]
    user = [SparseFeature("user", 2, 1)]  # it needs one, and the paper preset has none
    return DIEN(user, sequences("hist_"), sequences("neg_"), targets, {"dims": [200, 80]})


def _torch_rechub(rows: int) -> Call:
    session, batch = _rechub_session(), _random_batch(rows)
    return lambda: session.run(None, batch)


@cache
def _rechub_session() -> Any:
    """Its own ONNX export, on ONNX Runtime."""
    import onnxruntime
    from torch_rechub.utils.onnx_export import ONNXExporter

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with work_folder() as work, warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        exporter, file = (
            ONNXExporter(rechub_dien(ITEMS + 1, CATEGORIES + 1).eval()),
            work / "dien.onnx",
        )
        exporter.export(str(file), seq_length=STEPS, onnx_export_kwargs={"dynamo": False})
        return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _recbole(rows: int) -> Call:
    import torch
    from recbole.data.interaction import Interaction

    model, batch = _recbole_dien(), _random_batch(rows)
    interaction = Interaction(
        {
            "user_id": batch["user"],
            "item_id": batch["item"],
            "item_id_list": batch["hist_item"],
            "neg_item_id_list": batch["hist_item"],
            "item_length": np.full(rows, STEPS),
        }
    )
    return torch.inference_mode()(lambda: model.predict(interaction))


@cache
def _recbole_dien() -> Any:
    from benchmarks.rivals.recbole import recbole_trainer

    with work_folder() as work:
        (folder := work / "load").mkdir()
        rows = "".join(f"{item % 10}\t{item}\t{item}\n" for item in range(ITEMS))
        (folder / "load.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + rows)
        rows = "".join(f"{item}\t{item % CATEGORIES}\n" for item in range(ITEMS))
        (folder / "load.item").write_text("item_id:token\tcategory:token\n" + rows)
        settings = {"load_col": None, "embedding_size": _WIDTH, "MAX_ITEM_LIST_LENGTH": STEPS}
        with recbole_trainer("DIEN", "load", data_path=str(work), **settings) as (trainer, _):
            return trainer.model.eval()


def _deepctr_torch(rows: int) -> Call:
    import torch

    # On import, it starts a thread that asks the internet for its latest version.
    with patch("requests.get"), patch("threading.Thread"):
        from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
        from deepctr_torch.models import DIEN

    sizes = {"item": ITEMS + 1, "category": CATEGORIES + 1}
    features = [SparseFeat(name, size, _WIDTH) for name, size in sizes.items()]
    features += [
        VarLenSparseFeat(
            SparseFeat(f"hist_{name}", size, _WIDTH, embedding_name=name),
            maxlen=STEPS,
            length_name="length",
        )
        for name, size in sizes.items()
    ]
    model = DIEN(features, list(sizes), "AUGRU", dnn_hidden_units=(200, 80), init_std=0.05).eval()
    batch = _random_batch(rows) | {"length": np.full(rows, STEPS)}
    inputs = torch.tensor(np.column_stack([batch[name] for name in model.feature_index])).float()
    return torch.inference_mode()(lambda: model(inputs))


# By the name of each one's package.
PEERS: dict[str, Callable[[int], Call]] = {
    "openvino": _openvino,
    "torch-rechub": _torch_rechub,
    "recbole": _recbole,
    "deepctr-torch": _deepctr_torch,
}
