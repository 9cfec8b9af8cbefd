"""The recurrent layers' gradient is written by hand, so it is held to finite differences."""

import pytest
import torch
from torch.func import functional_call

from dien_batch._config import ModelConfig
from dien_batch.model import AUGRU, Extractor, _interest_layers

GATES = [{"reset_gate": "after"}, {"reset_gate": "before"}, {"state_bias": True}]


def assert_right_gradient(layer, inputs, *constants):
    if isinstance(layer, AUGRU):
        layer.forward = layer.final_states
    names, weights = zip(*layer.double().named_parameters(), strict=True)

    def run(*values):
        given = dict(zip(names, values[len(inputs) :], strict=True))
        return functional_call(layer, given, (*values[: len(inputs)], *constants))

    values = [each.double() for each in (*inputs, *map(torch.randn_like, weights))]
    assert torch.autograd.gradcheck(run, [each.requires_grad_() for each in values])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("reset_gate", ["after", "before"])
def test_the_extractors_gradient(reset_gate):
    layer = Extractor(2, 3, ModelConfig(reset_gate=reset_gate))
    assert_right_gradient(layer, [torch.randn(2, 3, 2)])


@pytest.mark.parametrize("gates", GATES, ids=str)
@pytest.mark.parametrize("kind", ["augru", "augru_reference", "agru", "aigru"])
def test_the_evolving_layers_gradient(kind, gates):
    mask = torch.arange(4) < torch.tensor([1, 3, 0, 2])[:, None]
    layer = AUGRU(2, 2, kind=kind, **gates)
    assert_right_gradient(layer, [torch.randn(4, 4, 2), torch.rand(4, 2, 4)], mask)


def test_the_extractor_is_pytorchs_gru():
    layer, behaviors = Extractor(5, 3, ModelConfig()), torch.randn(4, 6, 5)
    torch.testing.assert_close(layer(behaviors), layer.gru(behaviors)[0])


def test_a_state_does_not_depend_on_the_other_users_lengths():
    layer, lengths = AUGRU(3, 3).final_states, torch.tensor([2, 0, 5, 2, 1])
    inputs = torch.randn(5, 6, 3), torch.rand(5, 4, 6), torch.arange(6) < lengths[:, None]
    alone = [layer(*(each[[user]] for each in inputs)) for user in range(5)]
    torch.testing.assert_close(layer(*inputs), torch.cat(alone))
    assert not alone[1].any()


def test_the_aigru_gives_the_same_in_parts(monkeypatch):
    layer = AUGRU(3, 3, kind="aigru").final_states
    inputs = torch.randn(2, 4, 3), torch.rand(2, 7, 4), torch.ones(2, 4, dtype=torch.bool)
    whole, widths, recur = layer(*inputs), [], _interest_layers.recur

    def counting(cell, x, *others, **named):
        widths.append(x.shape[2])
        return recur(cell, x, *others, **named)

    monkeypatch.setattr(_interest_layers, "recur", counting)
    monkeypatch.setattr(_interest_layers, "_MAX_SCALED_INPUTS", 24)
    torch.testing.assert_close(layer(*inputs), whole)
    assert widths == [3, 3, 1]


@pytest.mark.parametrize("kind", ["augru", "aigru"])
def test_both_layers_train_under_mixed_precision(kind):
    extractor, evolution = Extractor(5, 3, ModelConfig()), AUGRU(3, 3, kind=kind).final_states
    behaviors, attention = torch.randn(2, 4, 5, requires_grad=True), torch.rand(2, 3, 4)
    gradients = []
    for is_mixed in (False, True):
        with torch.autocast("cpu", enabled=is_mixed):
            state = evolution(extractor(behaviors), attention, torch.ones(2, 4, dtype=torch.bool))
        gradients += torch.autograd.grad(state.sum(), behaviors)
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0)
