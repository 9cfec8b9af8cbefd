"""How the ranker orders cold items, and that a bundle's probe rows reach each of its rules."""

import numpy as np
import pytest
import torch

from dien_batch.runs import lifelike_inputs

from helpers import RICH_FEATURES, lively_run, rich_tables, write


@pytest.fixture
def run(tmp_path):
    paths = write(tmp_path, **rich_tables())
    return lively_run(paths, "default", RICH_FEATURES, evolution_steps=20, max_history=50)


def test_the_probes_reach_every_branch_of_the_ranker(run):
    inputs = run.probes().inputs
    flags = trained, described, has_events, seen = [
        inputs["signals"][..., run.encoders.spec.signal_columns.index(name)].ravel()
        for name in ("is_trained", "is_described", "has_events", "seen")
    ]
    assert set(np.ravel(flags)) == {0, 1}
    is_counted, has_prior = has_events + seen > 0, described > trained
    assert len(set(zip(is_counted, has_prior, strict=True))) == 4
    assert (is_counted & (trained + described == 0)).any()
    assert 0 in inputs["lengths"]


@pytest.mark.parametrize("bias", [-60, -5, 5])
def test_the_ranker_puts_evidence_above_none_and_an_event_lowers_no_item(bias, run):
    ranker = run.model.ranker
    inputs = lifelike_inputs(run.encoders, (7, 50, 12), np.random.default_rng(0))
    ranker.linear.bias.data.fill_(bias)
    own = torch.randn(*inputs["candidates"].shape, 2, generator=torch.Generator().manual_seed(0))
    features = torch.cat([3 * own, torch.from_numpy(inputs["signals"])], dim=-1)

    def logits(*flags):
        for name in ("is_trained", "is_described", "has_events", "seen"):
            features[..., ranker.names.index(name)] = name in flags
        return ranker.logits(features, torch.ones(len(features), 1))

    for evidence in ("is_described", "has_events", "seen"):
        assert logits(evidence).min() > logits().max()
    assert (logits("is_described", "has_events") >= logits("is_described")).all()
