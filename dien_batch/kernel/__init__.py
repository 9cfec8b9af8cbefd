"""The network's heavy layers as machine code for this CPU, compiled by LLVM when a model is opened.

`_layers.py` has the equations. The other modules are the small language that they are written in.
"""

from dien_batch.kernel._layers import Cell, Weights, head_kernel, interest_kernel
from dien_batch.kernel._machine import Kernel, Target
