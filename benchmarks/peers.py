"""Other DIENs, from their own packages, at the paper preset's size or a little below it.

Each function takes a batch, already encoded and in memory, and returns the call to time.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from dien_batch.scoring import open_session

from loads import CATEGORIES, ITEMS

Call = Callable[[], object]
_FIELDS = {"item": ITEMS + 1, "category": CATEGORIES + 1}
_WIDTH = 18


@dataclass(frozen=True)
class Batch:
    """Encoded rows for a peer, one for each candidate."""

    history: np.ndarray
    """[rows, steps], with 0 as padding."""
    lengths: np.ndarray
    targets: np.ndarray

    @classmethod
    def random(cls, lengths: np.ndarray, steps: int) -> "Batch":
        rng, lengths = np.random.default_rng(0), np.minimum(lengths, steps)
        history = rng.integers(1, ITEMS, (len(lengths), steps)) * (
            np.arange(steps) < lengths[:, None]
        )
        return cls(history, lengths, rng.integers(1, ITEMS, len(lengths)))

    def columns(self) -> dict[str, np.ndarray]:
        return {
            "user": np.ones_like(self.targets),
            "item": self.targets,
            "category": category_of(self.targets),
            "hist_item": self.history,
            "hist_category": category_of(self.history),
        }


def category_of(items: np.ndarray) -> np.ndarray:
    return (items % CATEGORIES + 1) * (items > 0)


def rechub_model(items: int = ITEMS + 1, categories: int = CATEGORIES + 1) -> torch.nn.Module:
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


def export_rechub(file: Path, steps: int) -> None:
    from torch_rechub.utils.onnx_export import ONNXExporter

    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        exporter = ONNXExporter(rechub_model().eval())
        exporter.export(str(file), seq_length=steps, onnx_export_kwargs={"dynamo": False})


def torch_rechub(batch: Batch) -> Call:
    session, columns = _rechub_session(batch.history.shape[1]), batch.columns()
    return lambda: session.run(None, columns)


def recbole(batch: Batch) -> Call:
    from recbole.data.interaction import Interaction

    model = _recbole_model(batch.history.shape[1])
    columns = {
        "user_id": np.ones_like(batch.targets),
        "item_id": batch.targets,
        "item_id_list": batch.history,
        "neg_item_id_list": batch.history,
        "item_length": batch.lengths,
    }
    interaction = Interaction(columns)
    return torch.inference_mode()(lambda: model.predict(interaction))


def deepctr_torch(batch: Batch) -> Call:
    # On import, it starts a thread that asks the internet for its latest version.
    with mock.patch("requests.get"), mock.patch("threading.Thread"):
        from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
        from deepctr_torch.models import DIEN

    features = [SparseFeat(name, size, _WIDTH) for name, size in _FIELDS.items()]
    features += [
        VarLenSparseFeat(
            SparseFeat(f"hist_{name}", size, _WIDTH, embedding_name=name),
            maxlen=batch.history.shape[1],
            length_name="length",
        )
        for name, size in _FIELDS.items()
    ]
    model = DIEN(features, list(_FIELDS), "AUGRU", dnn_hidden_units=(200, 80), init_std=0.05).eval()
    columns = {**batch.columns(), "length": batch.lengths}
    inputs = torch.from_numpy(
        np.column_stack([columns[name] for name in model.feature_index])
    ).float()
    return torch.inference_mode()(lambda: model(inputs))


def openvino(batch: Batch) -> Call:
    request = _openvino_model(*batch.history.shape).create_infer_request()
    inputs = [batch.history.astype(np.int32), batch.targets.astype(np.int32)]
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


PEERS = {
    "OpenVINO, fused GRU and AUGRU": openvino,
    "torch-rechub, ONNX Runtime": torch_rechub,
    "RecBole, PyTorch": recbole,
    "DeepCTR-Torch, PyTorch": deepctr_torch,
}


@cache
def _openvino_model(rows: int, steps: int) -> Any:
    """OpenVINO has no DIEN of its own, but fuses the cell of the authors' code when it finds it
    unrolled in a graph. This one has bilinear attention, no padding mask and ReLU for Dice, all of
    which favor it.
    """
    import openvino as ov
    from openvino import opset13 as op

    width, rng = 2 * _WIDTH, np.random.default_rng(0)

    def weight(*shape: int) -> Any:
        return op.constant(rng.normal(0, 0.2, shape).astype(np.float32))

    def dense(x: Any, layer: tuple[Any, Any]) -> Any:
        return op.add(op.matmul(x, layer[0], False, False), layer[1])

    def layer(inputs: int, outputs: int) -> tuple[Any, Any]:
        return weight(inputs, outputs), weight(1, outputs)

    inputs = op.parameter([rows, steps], np.int32), op.parameter([rows], np.int32)
    table, one = weight(ITEMS + 1, width), op.constant(np.ones(1, np.float32))
    behaviors, target = (op.gather(table, items, 0) for items in inputs)
    h = op.constant(np.zeros((rows, width), np.float32))
    of_gru = weight(1, 3 * width, width), weight(1, 3 * width, width), weight(1, 3 * width)
    lengths = op.constant(np.full(rows, steps, np.int32))
    extractor = op.gru_sequence(behaviors, op.unsqueeze(h, 1), lengths, *of_gru, width, "forward")
    interests = op.squeeze(extractor.output(0), 1)
    query = op.unsqueeze(op.matmul(target, weight(width, width), False, False), 2)
    attention = op.softmax(op.matmul(interests, query, False, False), 1)

    gates, proposal = layer(2 * width, 2 * width), layer(2 * width, width)
    by_step = [op.split(each, 1, steps).outputs() for each in (interests, attention)]
    for x, a in ([op.squeeze(each, 1) for each in pair] for pair in zip(*by_step, strict=True)):
        r, u = op.split(op.sigmoid(dense(op.concat([x, h], 1), gates)), 1, 2).outputs()
        c = op.tanh(dense(op.concat([x, op.multiply(r, h)], 1), proposal))
        kept = op.multiply(op.subtract(one, a), u)
        h = op.add(op.multiply(kept, h), op.multiply(op.subtract(one, kept), c))
    hidden = op.relu(dense(op.concat([h, target], 1), layer(2 * width, 200)))
    scores = op.sigmoid(dense(op.relu(dense(hidden, layer(200, 80))), layer(80, 1)))

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    settings["ENABLE_CPU_PINNING"] = False  # or the processes would all take the first core
    model = ov.compile_model(ov.Model([scores], list(inputs)), "CPU", settings)
    nodes = model.get_runtime_model().get_ordered_ops()
    if [node.get_rt_info()["layerType"].astype(str) for node in nodes].count("RNNSeq") != 2:
        raise RuntimeError("OpenVINO did not fuse both recurrences, so its rate would be unfair.")
    return model


@cache
def _rechub_session(steps: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        export_rechub(Path(folder, "peer.onnx"), steps)
        return open_session(Path(folder, "peer.onnx").read_bytes())


@cache
def _recbole_model(steps: int) -> Any:
    from recbole.config import Config
    from recbole.data import create_dataset

    import dien_batch.plugins.recbole  # noqa: F401  (it lets RecBole run beside NumPy 2)

    with tempfile.TemporaryDirectory() as root, mock.patch.object(sys, "argv", [""]):
        folder = Path(root, "load")
        folder.mkdir()
        rows = "".join(f"1\t{item}\t{item}\n" for item in range(ITEMS))
        (folder / "load.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + rows)
        rows = "".join(f"{item}\t{item % CATEGORIES}\n" for item in range(ITEMS))
        (folder / "load.item").write_text("item_id:token\tcategory:token\n" + rows)
        settings = {
            "data_path": root,
            "gpu_id": "",
            "load_col": None,
            "embedding_size": _WIDTH,
            "mlp_hidden_size": [80, 40],  # also its attention's, so less than the paper's 200-80
            "MAX_ITEM_LIST_LENGTH": steps,
        }
        with warnings.catch_warnings(action="ignore"):
            config = Config(model="DIEN", dataset="load", config_dict=settings)
            dataset = create_dataset(config)
            dataset.build()
    torch.autograd.set_detect_anomaly(False)
    return config.model_class(config, dataset).eval()
