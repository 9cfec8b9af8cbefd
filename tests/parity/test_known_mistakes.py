"""Mistakes that other DIEN implementations make, each as a test that would catch it here."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from dien_batch._storage import Location
from dien_batch.model import Dice
from dien_batch.model._auxiliary import MLPLoss
from dien_batch.nn import AUGRU
from dien_batch.runs import Run
from dien_batch.scoring.engines._devices import open_session
from dien_batch.tables.columns._ids import canonical_ids
from dien_batch.tables.columns._vocabulary import Vocabulary
from dien_batch.training._trainer import Trainer
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Sampler

from helpers import MAX_HISTORY, lively_run, read_dataset


@pytest.fixture(params=["paper", "reference", "clicks"])
def setup(request, paths):
    tables = {"events": paths["events"]}
    run = lively_run(tables, request.param, dropout=0, unknown_rate=0, signals=False)
    data = read_dataset(tables, run.config)
    return run, Sampler(data, 64, "cpu")


def group_of(sampler, chosen):
    return sampler.group(np.flatnonzero(chosen), 3, np.random.default_rng(0))


def test_dice_uses_stored_statistics_at_inference():
    dice, values = Dice(3), torch.randn(50, 3) * 4 + 2
    dice(values)
    assert torch.allclose(dice.eval()(values)[:2], dice(values[:2]))


def test_padding_enters_neither_the_pooled_history_nor_any_loss(setup):
    run, sampler = setup
    group = group_of(sampler, sampler.data.samples.earlier <= 5)
    history, lengths = group.inputs["history"], group.inputs["lengths"]
    junk = torch.randint(1, 20, (len(history), history.shape[1] + 4))
    real = torch.arange(junk.shape[1]) < lengths[:, None]

    def padded(tensor, junk=junk):
        return torch.where(real, torch.nn.functional.pad(tensor, (0, 4)), junk)

    times = {
        name: padded(group.inputs[name], junk % 2) for name in {"gaps", "ages"} & {*group.inputs}
    }
    noisy = replace(
        group,
        inputs={**group.inputs, **times, "history": padded(history)},
        negatives=padded(group.negatives),
    )
    losses = []
    for candidate in (group, noisy):
        torch.manual_seed(0)
        losses.append(
            batch_loss(run.model.train(), [candidate], run.config.training.auxiliary_weight).item()
        )
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("length", [0, 1])
def test_a_batch_of_empty_or_one_step_histories_has_finite_gradients(setup, length):
    run, sampler = setup
    group = group_of(sampler, sampler.data.samples.earlier == length)
    loss = batch_loss(run.model.train(), [group], run.config.training.auxiliary_weight)
    loss.backward()
    gradients = [p.grad.to_dense() for p in run.model.parameters() if p.grad is not None]
    assert all(tensor.isfinite().all() for tensor in [loss, *gradients])


def test_a_batch_of_one_trains_and_scores(setup):
    run, sampler = setup
    group = group_of(sampler, np.arange(len(sampler.data.rows.items)) == 2)
    assert batch_loss(run.model.train(), [group], run.config.training.auxiliary_weight).isfinite()
    one = {**group.inputs, "candidates": group.inputs["candidates"][:, :1]}
    assert run.model.eval()(**one)[0].shape == (1, 1)


def test_dices_alpha_trains(paths):
    run = lively_run({"events": paths["events"]})
    sampler = Sampler(read_dataset({"events": paths["events"]}, run.config), 64, "cpu")
    alpha = run.model.head.layers[1].alpha
    before = alpha.detach().clone()
    group = group_of(sampler, sampler.data.samples.earlier < 3)
    Trainer.start(run.model.train(), 0.01).step(batch_loss(run.model, [group], 1))
    assert (alpha != before).all()


def test_the_auxiliary_mlp_can_relate_a_state_to_an_item():
    """Only the pairing tells a behavior from a negative here, which no linear function can see."""
    torch.manual_seed(0)
    loss, states = MLPLoss(1, 1), torch.tensor([[-1.0], [1.0]])
    optimizer = torch.optim.Adam(loss.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        value = loss(states, states, -states)
        value.backward()
        optimizer.step()
    assert value < 0.1  # guessing gives 2 log 2


def test_large_ids_and_indices_never_pass_through_floats():
    ids = canonical_ids(pa.array([2**24, 2**24 + 1, 2**53, 2**53 + 1]), "id")
    assert sorted(Vocabulary.of(ids).encode(ids)) == [1, 2, 3, 4]


def test_the_export_is_not_traced_to_one_length(bundle, plain_model):
    session = open_session((bundle / "model.onnx").read_bytes())
    assert [value.type for value in session.get_inputs()] == ["tensor(int64)"] * 3
    steps = 25 * MAX_HISTORY
    history = np.random.default_rng(0).integers(20, size=(1, steps))
    inputs = {"history": history, "lengths": np.array([steps]), "candidates": history[:, :9]}
    expected = Run.load(Location.parse(plain_model / "run")).compute("scores", inputs)
    np.testing.assert_allclose(session.run(["scores"], inputs)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "moves"), [("augru", False), ("augru_reference", True)])
def test_the_two_augrus_differ_at_zero_attention(kind, moves):
    cell = AUGRU(4, 4, kind=kind).final_states
    state = cell(torch.randn(1, 3, 4), torch.zeros(1, 1, 3), torch.ones(1, 3, dtype=torch.bool))
    assert bool(state.any()) == moves
