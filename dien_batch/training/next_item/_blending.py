"""Fitting the blend: to the counts at earlier cut-offs, if any, and then to what is held out."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model import NETWORK_EVIDENCE, Blend
from dien_batch.tables import Encoders
from dien_batch.training.next_item._pools import K, Pool

_STEPS, _BATCH = 400, 64
_PRIOR_HITS = 5000
_TOP, _TOP_WEIGHT, _SEVERAL = 50, 4, 2
_UNLISTED = -1e4
_NETWORK = slice(len(NETWORK_EVIDENCE))
_ENOUGH = 1000  # held-out occasions, for a full second fit
_SAMPLE = 512  # occasions, which are enough to start a fit


@dataclass(frozen=True)
class _Pace:
    """How a fit goes."""

    linear_rate: float = 0.05
    hidden_rate: float = 0.05
    """0 leaves an untrained MLP out."""
    decay: float = 0.1
    length: float = 1
    """A multiple of the usual steps."""


def fit_counts(pool: Pool, encoders: Encoders) -> Blend:
    """From a pool without the network's evidence: a blend that disregards the network."""
    blend = _fit(_untrained(pool, encoders), pool, _Pace(0.05, 0.015, _decay(pool), length=3))
    with torch.no_grad():
        blend.hidden.weight[:, _NETWORK] = 0
        blend.scale[_NETWORK], blend.linear.weight[0, _NETWORK] = 1, -1
    return blend


def fit_blend(pool: Pool, encoders: Encoders, hidden: bool) -> Blend:
    """The linear layer, and with `hidden` the MLP too."""
    return _fit(_untrained(pool, encoders), pool, _Pace() if hidden else _Pace(hidden_rate=0))


def fit_further(pool: Pool, start: Blend) -> Blend:
    """A blend from `fit_counts` has learned from far more, so it moves only a little."""
    length = 0.5 * min(len(pool) / _ENOUGH, 1)
    return _fit(copy.deepcopy(start), pool, _Pace(0.005, 0.0015, _decay(pool), length))


@torch.no_grad()
def logits_of(blend: Blend, pool: Pool) -> Tensor:
    hidden = bool(blend.output.weight.any())
    return torch.cat([blend.logits(part.float(), hidden) for part in pool.evidence.split(_BATCH)])


def _untrained(pool: Pool, encoders: Encoders) -> Blend:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        blend = Blend(encoders.signal_columns, encoders.blend_size)
    some = _sample(pool)
    if len(used := some.evidence[some.weights > 0].float()):
        blend.center = used.mean(dim=0)
        # Adam would give any weight to a column that never varies here, but does in scoring.
        varies = (pool.evidence[pool.weights > 0] != used[0].half()).any(dim=0)
        blend.scale = varies / (used.std(dim=0, correction=0) + 0.1)
    return blend


def _decay(pool: Pool) -> float:
    """The same users come at every cut-off, and an MLP would learn a few of them by heart."""
    hits = int((pool.is_wanted & pool.listed).sum())
    return float(np.clip(_PRIOR_HITS / (1 + hits), 0.1, 2))


def _is_usable(pool: Pool) -> Tensor:
    return (pool.weights * pool.is_wanted).any(dim=1)


def _sample(pool: Pool) -> Pool:
    usable = _is_usable(pool).nonzero()[:, 0]
    return pool[usable[:: len(usable) // _SAMPLE + 1]]


@torch.enable_grad()
def _fit(blend: Blend, pool: Pool, pace: _Pace) -> Blend:
    usable, generator = _is_usable(pool).nonzero()[:, 0], torch.Generator().manual_seed(0)
    if len(usable) == 0:
        return blend
    layers = [*blend.hidden.parameters(), *blend.output.parameters()]
    groups = [
        {"params": blend.linear.parameters(), "lr": pace.linear_rate, "weight_decay": 0.0},
        {"params": layers, "lr": pace.hidden_rate, "weight_decay": pace.decay},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    # With one answer to a list there is less to learn, and too few are near its top to learn from.
    has_several = pool.wanted.float().mean() >= _SEVERAL
    most = _STEPS if has_several else _STEPS / 2
    steps = math.ceil(pace.length * min(most, 50 + int(pool.wanted.sum()) // 2))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    calibrate(blend, pool)
    for _ in range(steps):
        batch = pool[usable[torch.randint(len(usable), (_BATCH,), generator=generator)]]
        blend.zero_grad()
        logits = blend.logits(batch.evidence.float(), hidden=pace.hidden_rate > 0)
        loss = _loss(logits, batch)
        (loss + _TOP_WEIGHT * _top_loss(logits, batch) if has_several else loss).backward()
        optimizer.step()
        schedule.step()
    return blend


@torch.no_grad()
def calibrate(blend: Blend, pool: Pool) -> None:
    """Shift the logits until a user's chances add up to about 1."""
    if len(pool := _sample(pool)) == 0:
        return
    totals = (logits_of(blend, pool) + pool.weights.log()).logsumexp(dim=1)
    blend.linear.bias.sub_(totals.mean())


def _loss(logits: Tensor, pool: Pool) -> Tensor:
    """The softmax orders a user's items. The log loss makes users' scores comparable."""
    targets = pool.weights * pool.is_wanted
    softmax_loss = (logits + pool.weights.log()).logsumexp(dim=1, keepdim=True) - logits
    log_loss = (functional.softplus(logits) * pool.weights).sum(dim=1, keepdim=True) - logits
    return (targets * (softmax_loss + 0.25 * log_loss)).sum() / targets.sum()


def _top_loss(logits: Tensor, pool: Pool) -> Tensor:
    """A softmax over the best of a list alone, with the user's own items and without them.

    That of the whole catalog is mostly about its long tail.
    """
    listed = torch.stack([pool.listed, pool.listed & ~pool.is_seen])
    logits = logits.masked_fill(~listed, _UNLISTED)
    logits, best = logits.topk(min(_TOP, logits.shape[-1]))
    is_hit = (pool.is_wanted & listed).gather(2, best)
    targets = is_hit / pool.wanted[:, None].clamp(max=K).sqrt()
    return -(targets * logits.log_softmax(dim=2)).sum() / targets.sum().clamp(min=1)
