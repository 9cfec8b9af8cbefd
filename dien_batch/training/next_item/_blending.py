"""Fitting the blend to held-out events."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model import NETWORK_EVIDENCE, Blend
from dien_batch.signals import declared_columns
from dien_batch.tables import Encoders

_STEPS, _BATCH, _LEARNING_RATE = 400, 64, 0.05
_PRIOR = 1000  # in held-out events
_FIRST_COMEBACK_LOGIT = -7.0


@dataclass(frozen=True)
class Pool:
    """Held-out samples with their candidates, [samples, candidates]. The target comes first."""

    evidence: Tensor
    """[samples, candidates, evidence]"""
    weights: Tensor
    """How many items of the catalog each candidate stands for; 0 if it takes no part in a fit."""
    listed: Tensor
    """Whether a list could hold the candidate: it was retrieved, and is not excluded."""

    def __getitem__(self, samples: Tensor) -> "Pool":
        """By a mask, or by the samples' numbers."""
        # Indexing would copy one number at a time.
        samples = torch.arange(len(self.weights))[samples]
        parts = self.evidence, self.weights, self.listed
        return Pool(*(part.index_select(0, samples) for part in parts))

    def ranks(self, logits: Tensor) -> Tensor:
        """[samples]: the target's place in the list, from 1; infinite if no list could hold it."""
        places = ((logits >= logits[:, :1]) & self.listed).sum(dim=1)
        return torch.where(self.listed[:, 0], places, torch.inf)


@torch.enable_grad()
def fit_blend(pool: Pool, comebacks: Pool | None, encoders: Encoders, hidden: bool) -> Blend:
    """A linear blend, or one with the `hidden` layer too.

    Args:
        comebacks: training events among their users' own items, for `Comeback`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        blend = Blend(encoders.signal_columns, is_linear=not hidden)
        has_seen_answer = seen_answers(encoders)
        pool = pool[pool.weights[:, 0] > 0]
        if len(pool.weights) == 0:
            return blend
        used = pool.evidence[pool.weights > 0]
        blend.center = used.mean(dim=0)
        blend.scale = 1 / (used.std(dim=0, correction=0) + 0.1)

        groups = [{"params": blend.linear.parameters(), "weight_decay": 0.0}]
        if comebacks and blend.comeback:
            groups.append({"params": blend.comeback.parameters(), "weight_decay": 0.0})
        if hidden:
            layers = [*blend.hidden.parameters(), *blend.output.parameters()]
            groups.append({"params": layers, "weight_decay": 0.1})
        optimizer = torch.optim.AdamW(groups, _LEARNING_RATE, fused=True)
        steps = min(_STEPS, 50 + len(pool.weights) // 2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        _start_calibrated(blend, pool)
        if comebacks and blend.comeback:
            blend.comeback.is_fitted.fill_(1)
            torch.nn.init.constant_(blend.comeback.linear.bias, _FIRST_COMEBACK_LOGIT)
        for _ in range(steps):
            batch = pool[torch.randint(len(pool.weights), (_BATCH,))]
            logits = blend.logits(batch.evidence)
            # The softmax orders a user's items. The log loss makes users' scores comparable.
            loss = _softmax_loss(logits, batch.weights) + 0.25 * _log_loss(logits, batch.weights)
            if comebacks and blend.comeback:
                batch = comebacks[torch.randint(len(comebacks.weights), (_BATCH,))]
                logits = blend.comeback((batch.evidence - blend.center) * blend.scale)
                # These are training events, so the evidence that has seen their answers is zeroed.
                # Only the few held-out events can set its weights, so those are shrunk towards 0.
                unproven = blend.comeback.linear.weight[0, has_seen_answer]
                penalty = _PRIOR / len(pool.weights) * unproven.square().sum()
                loss = loss + _softmax_loss(logits, batch.weights) + penalty
            blend.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return blend


def seen_answers(encoders: Encoders) -> list[bool]:
    """[evidence]: which columns were made with a training event's own answer."""
    signals = [signal.source != "history" for signal in declared_columns(encoders)]
    return [True] * len(NETWORK_EVIDENCE) + signals


@torch.no_grad()
def _start_calibrated(blend: Blend, pool: Pool) -> None:
    """Shift the logits until a user's chances add up to about 1."""
    totals = (blend.logits(pool.evidence) + pool.weights.log()).logsumexp(dim=1)
    blend.linear.bias.sub_(totals.mean())


def _softmax_loss(logits: Tensor, weights: Tensor) -> Tensor:
    return ((logits + weights.log()).logsumexp(dim=1) - logits[:, 0]).mean()


def _log_loss(logits: Tensor, weights: Tensor) -> Tensor:
    return ((functional.softplus(logits) * weights).sum(dim=1) - logits[:, 0]).mean()
