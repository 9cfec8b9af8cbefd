"""A bundle on the fused kernels, with ONNX Runtime for the light work between them."""

from collections.abc import Callable

from dien_batch.kernel import Cell, Target, head_kernel, interest_kernel
from dien_batch.scoring.bundle._bundle import TOLERANCES, Bundle
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.engines._devices import Part, open_session
from dien_batch.tables import Arrays, Floats


class FusedEngine(Engine):
    """Each call runs on the calling thread. The engine is checked on the probe rows first."""

    name = "fused"

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.encoders, bundle.retriever)
        assert bundle.fused
        settings, weights = bundle.fused.settings, bundle.fused.weights
        target = Target.of_this_machine()
        parts = [Part(open_session(part)) for part in bundle.fused.parts]
        cell = Cell(settings.evolution, settings.reset_before)
        used = {name for part in parts for name in (*part.inputs, *part.outputs)}
        # `onnx_export/_fused.py` cuts the graph into these three parts.
        self._stages: list[Callable[[Arrays], Arrays]] = [
            parts[0],  # the embeddings, and the extractor if it is too wide for the kernel
            interest_kernel(weights, cell, used, target),  # the GRU, attention and the AUGRU
            parts[1],  # joins the head's inputs
            head_kernel(weights, target),  # the head's MLP
            parts[2],  # from its logits to the scores, through the ranker if there is one
        ]
        interest = bundle.graph.interest  # a part for that output alone, which needs no kernel
        self._of_interest = [Part(open_session(interest))] if interest else self._stages
        self._tables = bundle.fused.tables(bundle.graph)
        # A history costs as much as three candidates, so at 256 candidates it hardly counts.
        self.lanes, self.max_cells = target.lanes, 256 * target.lanes
        if "extractor.W" not in weights:  # then the extractor runs in ONNX Runtime
            self.user_cells = 256  # so that the states of a call fit the cache
            self.min_width = 6  # each lane of a split user runs that extractor again
        bundle.probes.check(self.compute, target.cpu, TOLERANCES["fp32"])

    def compute(self, output: str, inputs: Arrays) -> Floats:
        values = self._tables | inputs
        stages = iter(self._of_interest if output == "interest" else self._stages)
        while output not in values:
            values |= next(stages)(values)
        return values[output]
