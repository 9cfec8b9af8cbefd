"""Batches of whole sequences give the loss that scoring each target alone would give."""

import numpy as np
import pytest
import torch

from dien_batch._config import PRESETS
from dien_batch.model import ItemEmbedding, affinity
from dien_batch.model._dropout import Dropout
from dien_batch.runs import build_model
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Sources
from dien_batch.training.next_item import _loss
from dien_batch.training.next_item._task import NextItem

from helpers import (
    lively_run,
    read_dataset,
    write,
)


@pytest.fixture(scope="module")
def task(paths):
    config = PRESETS["default"].updated({"training": {"daily_repeats": 9}}, "the test")  # no gaps
    sources = Sources.open(config, paths["events"], paths["items"], None, None)
    return NextItem(Dataset.read(sources, config, Clock(), NextItem.split), config, "cpu")


@pytest.fixture
def model(task):
    torch.manual_seed(0)
    return build_model(task.config.model, task.data.catalog, task.data.encoders).eval()


def test_an_epoch_has_each_event_once_and_most_batches_have_one_length(task):
    batches = list(task.batches(np.random.default_rng(0)))
    targets = torch.cat([x.items[group.targets] for x in batches for group in x.groups])
    assert sorted(targets.tolist()) == sorted(task.data.rows.items[task.data.training].tolist())
    assert np.mean([len(batch.groups) for batch in batches]) < 1.2


def test_a_new_item_competes_with_none_that_its_user_had_however_long_ago(tmp_path):
    """Each user takes the items in order, so each had exactly those below the target."""
    user, item = np.divmod(np.arange(40 * 20), 20)
    paths = write(tmp_path, events={"user_id": user, "item_id": item, "timestamp": item})
    config = PRESETS["default"].updated({"model": {"max_history": 4}}, "the test")
    task = NextItem(data := read_dataset(paths, config), config, "cpu")
    for batch in task.batches(np.random.default_rng(0)):
        ids = data.encoders.items.decode(batch.items.numpy()).cast("string").cast("int64")
        ids = ids.fill_null(99).to_numpy()
        for group in batch.groups:
            expected = ids[batch.negatives] <= ids[group.targets.numpy(), None]
            is_known = ids[group.targets.numpy()] < 99
            actual = np.zeros_like(expected)
            actual[tuple(group.excluded.numpy())] = True
            np.testing.assert_array_equal(actual[is_known], expected[is_known])


def test_the_auxiliary_loss_is_a_softmax_over_the_negatives_that_compete(task, model, monkeypatch):
    monkeypatch.setattr(_loss, "_HEAD_TARGETS", 0)
    interests = []
    model.interest.register_forward_hook(lambda _, __, output: interests.append(output))
    batch = next(task.batches(np.random.default_rng(0)))
    loss = task.loss(model, batch) / task.config.training.auxiliary_weight

    losses, vectors = [], model.items(batch.items)
    for group, interest in zip(batch.groups, interests, strict=True):
        logits = affinity(interest[group.sequence, group.basket], vectors) + batch.log_counts
        others = logits[:, batch.negatives] - batch.log_draws
        others[group.excluded.unbind()] = -torch.inf
        both = torch.cat([logits.gather(1, group.targets[:, None]), others], dim=1)
        losses.append(-both.log_softmax(dim=1)[:, 0])
    torch.testing.assert_close(loss, torch.cat(losses).mean())


@torch.no_grad()
def test_whole_sequences_in_training_give_what_scoring_gives_for_each_target(paths, monkeypatch):
    run = lively_run({"events": paths["events"]}, "default", evolution_steps=3, embedding_size=8)
    task = NextItem(read_dataset({"events": paths["events"]}, run.config), run.config, "cpu")
    model, interests, features = run.model, [], []
    monkeypatch.setattr(_loss, "_HEAD_TARGETS", 10**6)
    batch = max(
        task.batches(np.random.default_rng(0)), key=lambda x: x.groups[-1].steps_before.max()
    )
    model.interest.register_forward_hook(lambda *call: interests.append(call[2]))
    model.head.register_forward_pre_hook(lambda _, inputs: features.extend(inputs[0][:, 0]))
    task.loss(model, batch)

    assert batch.groups[-1].steps_before.max() > 4
    for group, interest in zip(batch.groups, list(interests), strict=True):
        at = group.sequence, group.basket
        history, target = batch.items[group.history[at[0]]], batch.items[group.targets, None]
        times = {"gaps": group.gaps[at[0]], "ages": group.ages[at]}
        scored = model.encode(history, group.steps_before[at], target, **times)
        torch.testing.assert_close(interest[at], model.ranker_features(scored)[0])
        for own in scored.features[group.steps_before[at] > 0, 0]:
            torch.testing.assert_close(features.pop(0), own)


def test_the_item_table_holds_the_models_vectors(model):
    assert isinstance(model.items, ItemEmbedding)
    items = torch.tensor([[0, 3], [7, 1]])
    torch.testing.assert_close(model.items.as_table()(items), model.items(items))


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_drops_its_share_at_every_place_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(20_001, 4))
    assert (dropped == 0).float().mean(dim=0) == pytest.approx([rate] * 4, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.02)
    assert Dropout(rate).eval()(torch.ones(9)).eq(1).all()
