"""A cheap estimate of a next-item model's scores: its ranker alone, without the AUGRU."""

from functools import cached_property

import numpy as np

from dien_batch.scoring.bundle._graph import Graph, cut_part
from dien_batch.scoring.engines._devices import Part, open_session
from dien_batch.tables import Floats, Indices

_ROWS_AT_ONCE = 2048  # so that the hidden layer stays in the cache


class ScoreEstimator:
    """The ranker is cut from the graph on first use, and runs on the CPU whatever the engine."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def estimate(
        self, affinities: Floats, signals: Floats, lengths: Indices, items: Indices
    ) -> Floats | None:
        """[rows]: the scores if the AUGRU's head gave 0. None if the ranker cannot run alone."""
        if self._part is None:
            return None
        part, name, dtype, width = self._part
        if width != 2 + signals.shape[1]:  # a graph of format 2 holds some signals itself
            return None
        scores = np.empty(len(items), np.float32)
        for start in range(0, len(items), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            features = np.empty((len(scores[rows]), 1, width), dtype)
            features[:, 0, 0], features[:, 0, 1] = affinities[rows], 0
            features[:, 0, 2:] = signals[rows]
            inputs = {name: features, "lengths": lengths[rows], "candidates": items[rows, None]}
            scores[rows] = part(inputs)["scores"][:, 0]
        return scores

    @cached_property
    def _part(self) -> tuple[Part, str, np.dtype, int] | None:
        """The ranker, and the name, type and width of its input (affinity, logit, signals)."""
        import onnx
        from onnx.utils import Extractor

        model = onnx.load_from_string(self._graph.whole)
        nodes, signals = model.graph.node, {"signals"}
        signals |= {x.output[0] for x in nodes if x.op_type == "Cast" and x.input[0] in signals}
        joined = [x.output[0] for x in nodes if x.op_type == "Concat" and x.input[-1] in signals]
        if len(joined) != 1:
            return None
        known = [*joined, *(each.name for each in model.graph.input)]
        part = Part(open_session(cut_part(Extractor(model), known, ["scores"])))
        if not {*joined, "lengths", "candidates"}.issuperset(part.inputs):
            return None  # a subclass may give its ranker more to read
        (value,) = (x for x in model.graph.value_info if x.name == joined[0])
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return part, joined[0], dtype, tensor.shape.dim[-1].dim_value
