"""Fitting the ranker to a pool of candidates."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.evaluation import joined_lists
from dien_batch.model import NETWORK_FEATURES, Ranker
from dien_batch.retrieval import Pairs
from dien_batch.tables import Encoders, Indices
from dien_batch.training.next_item._pools import K, Pool

_UNLISTED_LOGIT = -1e4
_UNUSED = ("popularity",)  # it is for the output `lift`, and depends on the catalog's size


@dataclass(frozen=True)
class RankerSettings:
    """One set of values serves every log."""

    steps: int = 1500  # at most; a small pool gets fewer
    linear_steps: int = 150  # few, since that fit is repeated after each epoch
    batch_queries: int = 64
    linear_rate: float = 0.02
    hidden_rate: float = 0.015
    enough_users: int = 1500  # with fewer, the MLP's weight decay is above 1
    top: int = 50  # `top_loss` is over this many candidates
    top_weight: float = 20  # against 1 for the loss over the whole catalog
    network_shift: float = 2  # in standard deviations; see `shift_network_features`
    sampled_queries: int = 512  # for estimating the features' scales


SETTINGS = RankerSettings()


@torch.enable_grad()
def fit_ranker(
    pool: Pool,
    chosen: Indices,
    encoders: Encoders,
    hidden: bool = True,
    most_steps: float = math.inf,
) -> Ranker:
    """Fit a new ranker to the `chosen` queries. Without `hidden`, fit only its linear layer."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ranker = Ranker(encoders.spec.signal_columns, encoders.spec.ranker_width).train()
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    _initialize(
        ranker, _RankerBatch(pool, rng.permutation(len(pool.queries))[: SETTINGS.sampled_queries])
    )
    hits = np.bincount(pool.pairs.rows, pool.weights * pool.targets, len(pool.queries))
    if len(chosen := chosen[hits[chosen] > 0]) == 0:
        return ranker.eval()

    # The same users come at many cut-offs, and an MLP would learn a few users by heart.
    users = len(np.unique(pool.queries.users[chosen]))
    decay = float(np.clip(SETTINGS.enough_users / users, 0.1, 2))
    linear = [*ranker.linear.parameters(), ranker.prior_slope, ranker.prior_bias]
    layers = [*ranker.hidden.parameters(), *ranker.output.parameters()]
    groups = [
        {"params": linear, "lr": SETTINGS.linear_rate, "weight_decay": 0.0},
        {"params": layers, "lr": SETTINGS.hidden_rate, "weight_decay": decay},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    steps = math.ceil(
        min(100 + len(chosen) / 5, most_steps, SETTINGS.steps if hidden else SETTINGS.linear_steps)
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        batch = _RankerBatch(pool, rng.choice(chosen, min(SETTINGS.batch_queries, len(chosen))))
        noise = torch.randn(len(batch.sizes), 1, len(ranker.names), generator=generator)
        if encoders.spec.scored_every:
            batch.shift_network_features(ranker, generator)
        logits = batch.logits(ranker, hidden, min(decay / 2, 0.4) * noise)
        optimizer.zero_grad()
        (batch.loss(logits) + SETTINGS.top_weight * batch.top_loss(logits)).backward()
        optimizer.step()
        schedule.step()
    _add_up_to_one(ranker, _RankerBatch(pool, rng.permutation(chosen)[: SETTINGS.sampled_queries]))
    return ranker.eval()


@torch.no_grad()
def ranked_lists(ranker: Ranker, pool: Pool, chosen: Indices, k: int, exclude_seen: bool) -> Pairs:
    """The lists of the `chosen` queries, whose rows are those queries' numbers in the pool."""
    return joined_lists(
        (part, pool.lists(part, _RankerBatch(pool, part).logits(ranker).numpy(), k, exclude_seen))
        for part in np.array_split(chosen, len(chosen) // SETTINGS.sampled_queries + 1)
    )


class _RankerBatch:
    """Some queries of a pool. Each tensor is [queries, candidates], unless it says otherwise."""

    def __init__(self, pool: Pool, queries: Indices) -> None:
        grid, is_real = pool.grid(queries)
        self.features = torch.from_numpy(pool.features.take(grid, axis=0)).float()
        """[queries, candidates, features]"""
        self.weights = torch.from_numpy(pool.weights[grid] * is_real)
        self.targets = torch.from_numpy(pool.targets[grid]) * (self.weights > 0)
        self.is_listed = torch.from_numpy(pool.was_retrieved[grid]) & (self.weights > 0)
        self.is_seen = torch.from_numpy(pool.is_seen[grid])
        self.sizes = torch.from_numpy(pool.queries.sizes[queries, None])
        """[queries, 1]: how many targets each has."""

    def shift_network_features(self, ranker: Ranker, generator: torch.Generator) -> None:
        """Add a random amount for each query to the features that come from the network.

        In the replay of a schedule, only the held-out time has these features. From their level the
        ranker could tell that time from the rest, and would learn what is peculiar to it, such as a
        weekend. Without a schedule the queries are of all times, and a shift costs 2% of NDCG.
        """
        count, spreads = len(NETWORK_FEATURES), SETTINGS.network_shift / ranker.scale.clamp(min=0.1)
        shifts = torch.randn(len(self.sizes), 1, count, generator=generator)
        self.features[..., :count] += shifts * spreads[:count]

    def logits(self, ranker: Ranker, hidden: bool = True, noise: Tensor | None = None) -> Tensor:
        has_history = ranker.column(self.features[:, :1], "history_length") > 0
        return ranker.logits(self.features, has_history.float(), hidden, noise)

    def loss(self, logits: Tensor) -> Tensor:
        """The softmax orders a user's items. The log loss makes users' scores comparable."""
        targets = self.weights * self.targets / self.sizes.sqrt()
        softmax_loss = (logits + self.weights.log()).logsumexp(dim=1, keepdim=True) - logits
        log_loss = (functional.softplus(logits) * self.weights).sum(dim=1, keepdim=True) - logits
        return (targets * (softmax_loss + 0.25 * log_loss)).sum() / targets.sum()

    def top_loss(self, logits: Tensor) -> Tensor:
        """A softmax over only the top of each list, once with seen items and once without.

        The softmax over the whole catalog is mostly about its long tail.
        """
        listed = torch.stack([self.is_listed, self.is_listed & ~self.is_seen])
        top = min(SETTINGS.top, logits.shape[-1])
        logits, best = logits.masked_fill(~listed, _UNLISTED_LOGIT).topk(top)
        targets = (self.targets * listed).gather(2, best) / self.sizes.clamp(max=K).sqrt()
        return -(targets * logits.log_softmax(dim=2)).sum() / targets.sum().clamp(min=1)


@torch.no_grad()
def _initialize(ranker: Ranker, sample: _RankerBatch) -> None:
    """Scale the features, and start from each item's share of all events times some of its lift."""
    used, network = sample.features.flatten(0, 1), slice(len(NETWORK_FEATURES))
    ranker.center, spread = used.mean(dim=0), used.std(dim=0, correction=0)
    ranker.low, ranker.high = used.amin(dim=0) - spread, used.amax(dim=0) + spread
    # Adam would give any weight to a column that is constant here but varies in scoring.
    is_used = torch.tensor([name not in _UNUSED for name in ranker.names]) & (spread > 0)
    ranker.scale, weights = is_used / (spread + 0.1), torch.zeros(len(spread))
    all_time = max(i for i, name in enumerate(ranker.names) if name == "decayed_shares")
    weights[network], weights[all_time] = 0.5, 1
    ranker.linear.weight[0] = weights * (spread + 0.1)
    # The prior starts at an average item's chance, and stays there if the log has no cold items.
    log_weights = sample.weights.clamp(min=1e-9).log()
    totals = (ranker.column(sample.features, "affinity") + log_weights).logsumexp(dim=1)
    ranker.prior_bias.fill_(-totals.clamp(min=0).mean())
    _add_up_to_one(ranker, sample)


@torch.no_grad()
def _add_up_to_one(ranker: Ranker, sample: _RankerBatch) -> None:
    """Shift the logits until a user's chances add up to about 1."""
    totals = (sample.logits(ranker) + sample.weights.log()).logsumexp(dim=1)
    if totals.isfinite().any():
        ranker.linear.bias.sub_(totals[totals.isfinite()].mean())
