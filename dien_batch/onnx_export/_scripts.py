# mypy: ignore-errors
# ONNX Script compiles these functions; their annotations are tensor types that mypy cannot read.
"""The two recurrences in ONNX Script. Tracing would unroll them to one example's length."""

from functools import cache

from onnxscript import FLOAT, OnnxFunction, script
from onnxscript import opset18 as op

OPSET = 18


def extract(
    behaviors: FLOAT, input_weight: FLOAT, state_weight: FLOAT, bias: FLOAT, reset_before: bool
) -> FLOAT:
    """`Extractor.forward` as ONNX's own GRU, with weights in ONNX's layout."""
    states, _ = op.GRU(
        op.Transpose(behaviors, perm=[1, 0, 2]),
        input_weight,
        state_weight,
        bias,
        hidden_size=state_weight.shape[2],
        linear_before_reset=int(not reset_before),
    )
    return op.Transpose(op.Squeeze(states, [1]), perm=[1, 0, 2])


def evolve(
    inputs: FLOAT,
    bias: FLOAT,
    attention: FLOAT,
    real: FLOAT,
    weight: FLOAT,
    start: FLOAT,
    kind: str,
    reset_before: bool,
) -> FLOAT:
    """`Evolution.forward` as one `Loop`, with candidates as the innermost, vectorized axis.

    Args:
        inputs: [steps, users, 3 * state, 1], W x + b.
        bias: [3 * state, 1], b.
        attention: [steps, users, 1, candidates]
        real: [steps, users, 1, 1], 0 on padding.
        weight: [3 * state, state], U.
        start: [users, state, candidates], the first state. The result is the last.
    """
    return _loop(kind, reset_before)(inputs, bias, attention, real, weight, start)


@cache
def _loop(kind: str, reset_before: bool) -> OnnxFunction:
    # An `if` on one of these names is settled here, and leaves no branch in the graph.
    augru, agru, aigru = kind == "augru", kind == "agru", kind == "aigru"

    @script(default_opset=op)
    def loop(
        inputs: FLOAT, bias: FLOAT, attention: FLOAT, real: FLOAT, weight: FLOAT, start: FLOAT
    ) -> FLOAT:
        weight_r, weight_u, weight_c = op.Split(weight, axis=0, num_outputs=3)
        inputs_r, inputs_u, inputs_c = op.Split(inputs, axis=2, num_outputs=3)
        bias_r, bias_u, bias_c = op.Split(bias, axis=0, num_outputs=3)
        steps = op.Gather(op.Shape(inputs), 0)
        state = op.Identity(start)
        for t in range(steps):
            a = op.Gather(attention, t)
            x_r = op.Gather(inputs_r, t)
            x_u = op.Gather(inputs_u, t)
            x_c = op.Gather(inputs_c, t)
            if aigru:
                x_r = a * (x_r - bias_r) + bias_r
                x_u = a * (x_u - bias_u) + bias_u
                x_c = a * (x_c - bias_c) + bias_c

            reset = op.Sigmoid(op.MatMul(weight_r, state) + x_r)
            update = op.Sigmoid(op.MatMul(weight_u, state) + x_u)
            if reset_before:
                proposal = op.Tanh(op.MatMul(weight_c, reset * state) + x_c)
            else:
                proposal = op.Tanh(op.MatMul(weight_c, state) * reset + x_c)

            if augru:
                share = update * a
            elif agru:
                share = a
            elif aigru:
                share = update * op.Gather(real, t)
            else:
                is_real = op.Gather(real, t)
                share = is_real - update * (is_real - a)  # as a is 0 on padding
            state = (proposal - state) * share + state
        return state

    return loop
