"""What makes a training step cheap must leave its mathematics as it is."""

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


@pytest.fixture(scope="module")
def task(paths):
    config = PRESETS["default"].updated({"training": {"daily_repeats": 9}}, "the test")  # no gaps
    sources = Sources.open(config, paths["events"], paths["items"], None, None)
    return NextItem(Dataset.read(sources, config, Clock(), NextItem.split), config, "cpu")


@pytest.fixture
def model(task):
    torch.manual_seed(0)
    return build_model(task.config.model, task.data.catalog, task.data.encoders).eval()


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_drops_its_share_at_every_place_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(20_001, 4))
    assert (dropped == 0).float().mean(dim=0) == pytest.approx([rate] * 4, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.02)
    assert Dropout(rate).eval()(torch.ones(9)).eq(1).all()


def test_the_item_table_holds_the_models_vectors(model):
    assert isinstance(model.items, ItemEmbedding)
    items = torch.tensor([[0, 3], [7, 1]])
    torch.testing.assert_close(model.items.as_table()(items), model.items(items))


def test_an_epoch_has_each_event_once_and_most_batches_have_one_length(task):
    batches = list(task.batches(np.random.default_rng(0)))
    targets = torch.cat([x.items[group.targets] for x in batches for group in x.groups])
    assert sorted(targets.tolist()) == sorted(task.data.rows.items[task.data.training].tolist())
    assert np.mean([len(batch.groups) for batch in batches]) < 1.2


def test_the_auxiliary_loss_is_a_softmax_over_the_negatives_that_compete(task, model, monkeypatch):
    monkeypatch.setattr(_loss, "_HEAD_TARGETS", 0)
    interests = []
    model.interest.register_forward_hook(lambda _, __, output: interests.append(output))
    batch = next(task.batches(np.random.default_rng(0)))
    loss = task.loss(model, batch) / task.config.training.auxiliary_weight

    losses, vectors = [], model.items(batch.items)
    for group, interest in zip(batch.groups, interests, strict=True):
        logits = affinity(interest[group.sequence, group.moment], vectors) + batch.log_counts
        others = logits[:, batch.negatives] - batch.log_draws
        others[group.excluded.unbind()] = -torch.inf
        both = torch.cat([logits.gather(1, group.targets[:, None]), others], dim=1)
        losses.append(-both.log_softmax(dim=1)[:, 0])
    torch.testing.assert_close(loss, torch.cat(losses).mean())
