"""The network's heavy layers as machine code for this CPU, compiled by LLVM when a model is opened.

It keeps the recurrent states in the cache, whereas ONNX Runtime takes twelve operators per step.

`_layers.py` has the equations. The other modules are the small language that they are written in:
`_values.py` has its arithmetic, `_program.py` its loops and memory, `_products.py` and
`_functions.py` its matrix products and activations, and `_machine.py` compiles and calls it.
"""

from dien_batch.kernel._layers import Cell, Weights, head_kernel, interest_kernel
from dien_batch.kernel._machine import Kernel, Target
