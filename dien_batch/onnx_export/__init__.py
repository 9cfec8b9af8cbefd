"""From a run to a bundle: one ONNX graph of standard operators, checked against PyTorch.

`export` in `_export.py` is the whole command. `_layers.py` swaps in layers that can be traced,
`_graph.py` traces the network, `_files.py` stores its large tables apart, and `_fused.py` cuts the
graph into the parts that the fused CPU engine runs.
"""

from dien_batch.onnx_export._any_module import export_onnx
from dien_batch.onnx_export._export import export
