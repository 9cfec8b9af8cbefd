"""DIEN's layers, for a model or a training loop of your own. `dien_batch.train` uses the same ones.

docs/nn.md shows them in use.
"""

from dien_batch.model import AUGRU, DIEN, auxiliary_loss
from dien_batch.onnx_export import export_onnx

__all__ = ["AUGRU", "DIEN", "auxiliary_loss", "export_onnx"]
