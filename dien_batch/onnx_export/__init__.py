"""From a run to a bundle: one ONNX graph of standard operators, checked against PyTorch."""
