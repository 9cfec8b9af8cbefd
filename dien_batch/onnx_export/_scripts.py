# mypy: ignore-errors
# ONNX Script compiles these functions; their annotations are tensor types that mypy cannot read.
"""ONNX Script for the recurrence, and for three operators that the exporter cannot translate."""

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


def recur(
    steps: Sequence[FLOAT],
    weights: Sequence[FLOAT],
    start: FLOAT,
    kind: str,
    reset_before: bool,
    has_state_bias: bool,
) -> tuple[FLOAT, FLOAT]:
    """The `AUGRU`, or a plain GRU, as one `Scan`. Unlike `Loop`, it never makes the host wait for
    a GPU. The equations are those of `model/_gru_loop.py`.

    Candidates are the outer axis. Each product with U is then one plain matrix product, and
    adding the users' inputs is one long vector addition, whether a user has 1 candidate or 100.
    The *gates* are r and u side by side, which share one product, sum and sigmoid.

    Args:
        steps: W x + b of the gates [steps, users, 2 * state] and of c [steps, users, state];
            attention [steps, candidates, users, 1]; and the mask [steps, users, 1], 0 on padding.
        weights: U of the gates [state, 2 * state] and of c [state, state]; b of each; and the
            bias [state] that is added to Uc h if `has_state_bias`.
        start: [candidates, users, state], the first state. A plain GRU's is [users, state].
        kind: one of the `AUGRU`'s, or "gru", which reads neither the attention nor the mask.

    Returns:
        The last state, and that of each step.
    """
    # An `if` on a plain Python name is decided at compile time, and leaves no branch in the graph.
    gru, augru, agru, aigru = (kind == name for name in ("gru", "augru", "agru", "aigru"))
    # Each variant needs its own domain, or the exporter would take them for the same function.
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
            reset, update = op.Split(gates, axis=-1, num_outputs=2)
            if reset_before:
                recalled = op.MatMul(reset * state, weight_c)
            elif has_state_bias:
                recalled = (op.MatMul(state, weight_c) + state_bias) * reset
            else:
                recalled = op.MatMul(state, weight_c) * reset
            proposal = op.Tanh(recalled + x_c)

            if gru:
                following = (state - proposal) * update + proposal
            else:
                if augru:
                    share = update * a
                elif agru:
                    share = a
                elif aigru:
                    share = update * is_real
                else:  # augru_reference: 1 - (1 - a) u, and 0 on padding, where a is 0
                    share = update * (a - is_real) + is_real
                following = (proposal - state) * share + state
            return following, op.Identity(following)

        last, states = op.Scan(
            start, inputs_gates, inputs_c, attention, mask, body=step, num_scan_inputs=4
        )
        return last, states

    return scan(*steps, *weights, start)
