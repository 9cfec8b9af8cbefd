"""The kernels' activations, gates and matrix products, each against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from dien_batch.kernel import Cell, Target, _functions, interest_kernel
from dien_batch.kernel._products import linear
from dien_batch.kernel._program import Program


def kernel_of(function, inputs, outputs, target=None):
    target = target or Target.of_this_machine()
    k = Program(target, {"x": ("users", inputs)}, {"y": ("users", outputs)})
    for _ in k.blocks():
        k.write("y", 0, function(k, k.read("x")))
    kernel = k.compile()
    return lambda x: kernel({"x": x})["y"]


@pytest.mark.parametrize(
    ("name", "exact", "lowest"),
    [
        ("tanh2", lambda x: np.tanh(x * np.log(2) / 2), -1e30),
        ("sigmoid2", lambda x: (np.tanh(x * np.log(2) / 2) + 1) / 2, -1e30),
        ("decay2", lambda x: 2**-x, 0),
    ],
)
def test_an_activation_is_right_everywhere(name, exact, lowest):
    def apply(_, x):
        x[0] = getattr(_functions, name)(x[0])
        return x

    x = np.append(np.linspace(-150, 150, 400_001), [-1e30, 1e30, 1e-30, np.nan]).clip(min=lowest)
    x = x.astype(np.float32)[:, None]
    np.testing.assert_allclose(kernel_of(apply, 1, 1)(x), exact(x.astype(float)), atol=5e-7, rtol=0)


@pytest.mark.parametrize("size", [40, 400])
@pytest.mark.parametrize("name", ["W", "b"])
def test_a_gate_saturates_however_large_its_weights(name, size):
    rng = np.random.default_rng(0)
    zeros = {"W": np.zeros((3, 1)), "U": np.zeros((3, 1)), "b": np.zeros(3), "b_state": np.zeros(3)}
    weights = {f"{layer}.{n}": zeros[n] for layer in ("extractor", "evolution") for n in zeros}
    weights["attention.W"] = np.ones((1, 1))
    weights["extractor.b"] = np.array([0, -400, 400])  # every interest is 1
    weights[f"evolution.{name}"] = size * np.array([-1, 1, -1]).reshape(zeros[name].shape)
    kernel = interest_kernel(weights, Cell("augru", False), (), Target.of_this_machine())
    behaviors, targets = rng.normal(size=(2, 3, 1, 1))
    outputs = kernel({"behaviors": behaviors, "mask": np.ones((3, 1)), "targets": targets})
    np.testing.assert_allclose(outputs["evolved"], -1, atol=1e-6)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (5, 2), (12, 4), (31, 6), (40, 8)])
@pytest.mark.parametrize("floats", [4, 16])
def test_a_product_has_any_size(outputs, inputs, floats):
    rng = np.random.default_rng(0)
    weight, bias, x = (rng.uniform(-1, 1, x) for x in [(outputs, inputs), outputs, (37, inputs)])
    target = replace(Target.of_this_machine(), registers=32, floats=floats)
    product = kernel_of(lambda k, x: linear(k, weight, x, bias), inputs, outputs, target)
    np.testing.assert_allclose(product(x), x @ weight.T + bias, atol=2e-6)
    with pytest.raises(ValueError, match="shape"):
        product(x[:, 1:])
