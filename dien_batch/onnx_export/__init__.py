"""From a run to a bundle: one ONNX graph of standard operators, checked against PyTorch."""

from dien_batch.onnx_export._any_module import export_onnx
from dien_batch.onnx_export._export import export
