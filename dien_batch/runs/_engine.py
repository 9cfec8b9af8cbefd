"""Scoring straight from a run, with no export, as `dien-batch predict` does."""

from dien_batch.runs._run import Run
from dien_batch.scoring import Engine
from dien_batch.tables import Arrays, Floats


class TorchEngine(Engine):
    """Runs the model in PyTorch."""

    name = "pytorch"
    max_cells = 4096

    def __init__(self, run: Run) -> None:
        super().__init__(run.encoders, run.retriever())
        self._run = run

    def compute(self, output: str, inputs: Arrays) -> Floats:
        return self._run.compute(output, inputs)
