# mypy: ignore-errors
# ONNX Script compiles these functions; their annotations are tensor types that mypy cannot read.
"""In ONNX Script: the two recurrences, which tracing would unroll to one example's length, and
the few operators of PyTorch that its exporter has no translation for.
"""

from collections.abc import Sequence

from onnxscript import FLOAT, graph, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

OPSET = 18


def to(values: FLOAT, dtype: int) -> FLOAT:
    return op.Cast(values, to=dtype)


def subtract_from(values: FLOAT, number: float) -> FLOAT:
    return op.Sub(op.CastLike(number, values), values)


def transposed(matrix: FLOAT) -> FLOAT:
    return op.Transpose(matrix, perm=[1, 0])


def extract(behaviors: FLOAT, input_weight: FLOAT, state_weight: FLOAT, bias: FLOAT) -> FLOAT:
    """`Extractor.forward`, from [steps, users, width] to [steps, users, state].

    The weights are in the layout of ONNX's GRU.
    """
    size = state_weight.shape[2]
    states, _ = op.GRU(
        behaviors, input_weight, state_weight, bias, hidden_size=size, linear_before_reset=1
    )
    return op.Squeeze(states, [1])


@script(default_opset=op)
def extract_reset_before(
    inputs_gates: FLOAT, inputs_c: FLOAT, weight_gates: FLOAT, weight_c: FLOAT, start: FLOAT
) -> FLOAT:
    """The same with the reset gate before the product, for which ONNX's GRU has no CUDA kernel.

    It takes W x + b and U in the shapes that `evolve` does, and the first state [users, state].
    """

    @graph()
    def step(state, x_gates, x_c):
        gates = op.Sigmoid(op.MatMul(state, weight_gates) + x_gates)
        reset, update = op.Split(gates, axis=1, num_outputs=2)
        proposal = op.Tanh(op.MatMul(reset * state, weight_c) + x_c)
        following = (state - proposal) * update + proposal
        return following, op.Identity(following)

    _, states = op.Scan(start, inputs_gates, inputs_c, body=step, num_scan_inputs=2)
    return states


def evolve(
    steps: Sequence[FLOAT],
    weights: Sequence[FLOAT],
    start: FLOAT,
    kind: str,
    reset_before: bool,
    has_state_bias: bool,
) -> tuple[FLOAT, FLOAT]:
    """The `AUGRU` as one `Scan`. Unlike a `Loop`, it never makes the host wait for a GPU.

    Candidates are the outer axis. Each product with U is then one plain matrix product, and
    adding the users' inputs is one long vector addition, whether a user has 1 candidate or 100.
    The *gates* are r and u side by side, which share one product, sum and sigmoid.

    Args:
        steps: W x + b of the gates [steps, users, 2 * state] and of c [steps, users, state];
            attention [steps, candidates, users, 1]; and the mask [steps, users, 1], 0 on padding.
        weights: U of the gates [state, 2 * state] and of c [state, state]; b of each; and the
            bias [state] that is added to Uc h if `has_state_bias`.
        start: [candidates, users, state], the first state.

    Returns:
        The last state, and that of each step.
    """
    # An `if` on one of these names is settled here, and leaves no branch in the graph.
    augru, agru, aigru = kind == "augru", kind == "agru", kind == "aigru"
    # The exporter takes two functions of one name and domain for the same.
    domain = Opset(f"dien_batch.{kind}_{reset_before}_{has_state_bias}", 1)

    @script(domain, default_opset=op)
    def scan(
        inputs_gates: FLOAT,
        inputs_c: FLOAT,
        attention: FLOAT,
        mask: FLOAT,
        weight_gates: FLOAT,
        weight_c: FLOAT,
        bias_gates: FLOAT,
        bias_c: FLOAT,
        state_bias: FLOAT,
        start: FLOAT,
    ) -> tuple[FLOAT, FLOAT]:
        @graph()
        def step(state, x_gates, x_c, a, is_real):
            if aigru:
                x_gates = a * (x_gates - bias_gates) + bias_gates
                x_c = a * (x_c - bias_c) + bias_c

            gates = op.Sigmoid(op.MatMul(state, weight_gates) + x_gates)
            reset, update = op.Split(gates, axis=2, num_outputs=2)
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
                share = update * is_real
            else:
                share = update * (a - is_real) + is_real  # as a is 0 on padding
            following = (proposal - state) * share + state
            return following, op.Identity(following)

        last, states = op.Scan(
            start, inputs_gates, inputs_c, attention, mask, body=step, num_scan_inputs=4
        )
        return last, states

    return scan(*steps, *weights, start)
