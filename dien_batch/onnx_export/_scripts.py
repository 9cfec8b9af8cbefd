# mypy: ignore-errors
# ONNX Script compiles these functions; their annotations are tensor types that mypy cannot read.
"""The two recurrences in ONNX Script. Tracing would unroll them to one example's length."""

from onnxscript import FLOAT, script
from onnxscript import opset18 as op

OPSET = 18


def gru(behaviors: FLOAT, input_weight: FLOAT, state_weight: FLOAT, bias: FLOAT) -> FLOAT:
    """ONNX's own GRU, from and to [users, steps, width], with weights in its layout."""
    states, _ = op.GRU(
        op.Transpose(behaviors, perm=[1, 0, 2]),
        input_weight,
        state_weight,
        bias,
        hidden_size=state_weight.shape[2],
        # The paper's reset gate, and the only one that has a CUDA kernel.
        linear_before_reset=1,
    )
    return op.Transpose(op.Squeeze(states, [1]), perm=[1, 0, 2])


@script(default_opset=op)
def augru(inputs: FLOAT, attention: FLOAT, state_weight: FLOAT, start: FLOAT) -> FLOAT:
    """The loop of `AUGRU.forward`, with candidates as the innermost, vectorized axis.

    Args:
        inputs: [steps, users, 3 * width, 1]
        attention: [steps, users, 1, candidates]
        state_weight: [3 * width, width]
        start: [users, width, candidates], the first state. The last has the same shape.
    """
    weight_r, weight_u, weight_c = op.Split(state_weight, axis=0, num_outputs=3)
    inputs_r, inputs_u, inputs_c = op.Split(inputs, axis=2, num_outputs=3)
    steps = op.Gather(op.Shape(inputs), 0)
    state = op.Identity(start)
    for t in range(steps):
        reset = op.Sigmoid(op.MatMul(weight_r, state) + op.Gather(inputs_r, t))
        update = op.Sigmoid(op.MatMul(weight_u, state) + op.Gather(inputs_u, t))
        proposal = op.Tanh(op.MatMul(weight_c, state) * reset + op.Gather(inputs_c, t))
        state = (proposal - state) * (update * op.Gather(attention, t)) + state
    return state
