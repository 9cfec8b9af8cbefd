# mypy: ignore-errors
# ONNX Script compiles these functions; their annotations are tensor types that mypy cannot read.
"""In ONNX Script: the two recurrences, which tracing would unroll to one example's length, and
the few operators of PyTorch that its exporter has no translation for.
"""

from functools import cache

from onnxscript import BOOL, FLOAT, INT64, OnnxFunction, graph, script
from onnxscript import opset18 as op

OPSET = 18


def to(values: FLOAT, dtype: int) -> FLOAT:
    return op.Cast(values, to=dtype)


def subtract_from(values: FLOAT, number: float) -> FLOAT:
    return op.Sub(op.CastLike(number, values), values)


def transposed(matrix: FLOAT) -> FLOAT:
    return op.Transpose(matrix, perm=[1, 0])


def extract(
    behaviors: FLOAT, input_weight: FLOAT, state_weight: FLOAT, bias: FLOAT, reset_before: bool
) -> FLOAT:
    """`Extractor.forward`, from [steps, users, width] to [steps, users, state].

    The weights are in the layout of ONNX's GRU.
    """
    if reset_before:
        # ONNX's GRU can do this too, but ONNX Runtime then has no CUDA kernel for it.
        return _extract_reset_before(behaviors, input_weight, state_weight, bias)
    size = state_weight.shape[2]
    states, _ = op.GRU(
        behaviors, input_weight, state_weight, bias, hidden_size=size, linear_before_reset=1
    )
    return op.Squeeze(states, [1])


@script(default_opset=op)
def _extract_reset_before(
    behaviors: FLOAT, input_weight: FLOAT, state_weight: FLOAT, bias: FLOAT
) -> FLOAT:
    input_bias, state_bias = op.Split(bias, axis=1, num_outputs=2)
    inputs = op.MatMul(behaviors, op.Transpose(input_weight, perm=[0, 2, 1]))
    inputs_u, inputs_r, inputs_c = op.Split(
        inputs + (input_bias + state_bias), axis=2, num_outputs=3
    )
    weights = op.Transpose(op.Squeeze(state_weight, [0]), perm=[1, 0])
    weight_u, weight_r, weight_c = op.Split(weights, axis=1, num_outputs=3)

    @graph()
    def step(t: INT64, go_on: BOOL, state):
        reset = op.Sigmoid(op.MatMul(state, weight_r) + op.Gather(inputs_r, t))
        update = op.Sigmoid(op.MatMul(state, weight_u) + op.Gather(inputs_u, t))
        proposal = op.Tanh(op.MatMul(reset * state, weight_c) + op.Gather(inputs_c, t))
        following = (state - proposal) * update + proposal
        return op.Identity(go_on), following, op.Identity(following)

    first = op.Gather(inputs_c, 0)
    _, states = op.Loop(op.Gather(op.Shape(inputs), 0), None, first - first, body=step)
    return states


def evolve(
    inputs_r: FLOAT,
    inputs_u: FLOAT,
    inputs_c: FLOAT,
    input_bias: FLOAT,
    attention: FLOAT,
    mask: FLOAT,
    weight: FLOAT,
    state_bias: FLOAT,
    start: FLOAT,
    kind: str,
    reset_before: bool,
    has_state_bias: bool,
) -> FLOAT:
    """`Evolution.forward` as one `Loop`.

    Candidates are the outer axis. Each product with U is then one plain matrix product, and
    adding the users' inputs is one long vector addition, whether a user has 1 candidate or 100.

    Args:
        inputs_r, inputs_u, inputs_c: [steps, users, state], each gate's W x + b.
        input_bias: [3 * state], b.
        attention: [steps, candidates, users, 1]
        mask: [steps, users, 1], 0 on padding.
        weight: [state, 3 * state], U.
        state_bias: [state], added to Uc h if `has_state_bias`.
        start: [candidates, users, state], the first state. The result is the last.
    """
    loop = _loop(kind, reset_before, has_state_bias)
    return loop(
        inputs_r, inputs_u, inputs_c, input_bias, attention, mask, weight, state_bias, start
    )


@cache
def _loop(kind: str, reset_before: bool, has_state_bias: bool) -> OnnxFunction:
    # An `if` on one of these names is settled here, and leaves no branch in the graph.
    augru, agru, aigru = kind == "augru", kind == "agru", kind == "aigru"

    @script(default_opset=op)
    def loop(
        inputs_r: FLOAT,
        inputs_u: FLOAT,
        inputs_c: FLOAT,
        input_bias: FLOAT,
        attention: FLOAT,
        mask: FLOAT,
        weight: FLOAT,
        state_bias: FLOAT,
        start: FLOAT,
    ) -> FLOAT:
        weight_r, weight_u, weight_c = op.Split(weight, axis=1, num_outputs=3)
        bias_r, bias_u, bias_c = op.Split(input_bias, axis=0, num_outputs=3)
        ones = op.Unsqueeze(state_bias * 0.0 + 1.0, [0])
        state = op.Identity(start)
        for t in range(op.Gather(op.Shape(attention), 0)):
            # A product with ones spreads a over the state faster than broadcasting does.
            a = op.MatMul(op.Gather(attention, t), ones)
            x_r = op.Gather(inputs_r, t)
            x_u = op.Gather(inputs_u, t)
            x_c = op.Gather(inputs_c, t)
            if aigru:
                x_r = a * (x_r - bias_r) + bias_r
                x_u = a * (x_u - bias_u) + bias_u
                x_c = a * (x_c - bias_c) + bias_c

            reset = op.Sigmoid(op.MatMul(state, weight_r) + x_r)
            update = op.Sigmoid(op.MatMul(state, weight_u) + x_u)
            if reset_before:
                recalled = op.MatMul(reset * state, weight_c)
            elif has_state_bias:
                recalled = (op.MatMul(state, weight_c) + state_bias) * reset
            else:
                recalled = op.MatMul(state, weight_c) * reset
            proposal = op.Tanh(recalled + x_c)

            if augru:
                share = update * a
            elif agru:
                share = a
            elif aigru:
                share = update * op.MatMul(op.Gather(mask, t), ones)
            else:
                step_mask = op.MatMul(op.Gather(mask, t), ones)
                share = update * (a - step_mask) + step_mask  # as a is 0 on padding
            state = (proposal - state) * share + state
        return state

    return loop
