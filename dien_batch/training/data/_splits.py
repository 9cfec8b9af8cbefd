"""Splitting the samples into those to train on and those held out for validation.

A splitter returns the numbers of both. Its `unseen` marks the samples that the run given as
`--init` has not learned, because only those can validate a warm start.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dien_batch._config import TrainingConfig
from dien_batch._errors import DienError
from dien_batch.replay import Log
from dien_batch.tables import Indices, Mask, hash_ids, parts, slices, where
from dien_batch.training.data._samples import Samples

Split = tuple[Indices, Indices]
Splitter = Callable[[Samples, Log, TrainingConfig, Mask | None], Split]


@dataclass(frozen=True)
class SplitSettings:
    """How much is held out if the config has no `validation_size`. The ranges keep validation
    precise on a small log, and quick on a large one.
    """

    latest_share: float = 0.15  # of the impressions, or of the events of a scheduled model
    impressions: tuple[int, int] = 2000, 100_000
    by_user_share: float = 0.03  # smaller, since the network never learns these events
    by_user_baskets: tuple[int, int] = 5000, 20_000
    enough_unseen: int = 400  # a warm start with fewer new samples also holds out old ones


SETTINGS = SplitSettings()


def split_impressions(
    samples: Samples, log: Log, config: TrainingConfig, unseen: Mask | None
) -> Split:
    """Hold out the latest. If too many share the latest time, hold out those of some users."""
    count, scratch, (least, most) = len(samples), samples.scratch, SETTINGS.impressions
    default = int(np.clip(SETTINGS.latest_share * count, min(least, count // 5 + 1), most))
    size = _at_most_half_unseen(min(config.validation_size or default, count), unseen)
    start = scratch.sorted(parts(samples.seconds))[-size]
    held_out = scratch.array(part >= start for part in parts(samples.seconds))
    if np.count_nonzero(held_out) > max(2 * size, count / 2):
        hashes, spans = np.append(np.uint64(0), hash_ids(samples.user_ids.ids)), slices(count)
        last = scratch.sorted(hashes[samples.users[x][held_out[x]]] for x in spans)[size - 1]
        held_out = scratch.array(held_out[x] & (hashes[samples.users[x]] <= last) for x in spans)
    training, validation = _split(samples, held_out)
    assert samples.labels is not None
    if sum(np.count_nonzero(samples.labels[x, 0]) for x in parts(training)) in (0, len(training)):
        raise DienError(
            f"Every sample with the label {int(not samples.labels[training[0], 0])} is among the "
            "latest, which are held out, so none is left to learn from. Bring more data, or "
            "lower validation_size."
        )
    return training, validation


def split_events(samples: Samples, log: Log, config: TrainingConfig, unseen: Mask | None) -> Split:
    """Hold out the latest periods of a job that runs on a schedule, or else users' last events."""
    if not log.recipe.scored_every:
        return _split_by_user(samples, config, unseen)
    times = log.events.times
    size = min(config.validation_size or math.ceil(SETTINGS.latest_share * len(times)), len(times))
    start = times[-_at_most_half_unseen(size, unseen)] - log.recipe.resolution
    # Hold out whole periods, unless that would leave too little to train on.
    cut_off = cut_off_before(log, start, slack=0.25)
    if times[len(times) // 2] < cut_off <= log.end - log.recipe.resolution:
        start = cut_off
    return _split(samples, log.scratch.array(part >= start for part in parts(log.times)))


def cut_off_before(log: Log, time: float, slack: float = 0) -> float:
    """The schedule's last cut-off that is at most `slack` periods after `time`.

    Periods are counted back from the first cut-off after the log. Long ones start at a midnight.
    """
    period = log.recipe.scored_every
    assert period
    step = min(period, log.recipe.day)
    end = ((log.end - log.recipe.resolution) // step + 1) * step
    return end - period * math.ceil((end - time) / period - slack)


def _split_by_user(samples: Samples, config: TrainingConfig, unseen: Mask | None) -> Split:
    """Hold out the last basket of users in random order, then their second last, and so on.

    One cut-off time for everybody would keep the newest items out of training.
    """
    count, spans, scratch, ends = len(samples), samples.spans, samples.scratch, samples.ends
    starts_basket = scratch.array(
        np.diff(ends[x], prepend=ends[x.start - 1] if x.start else -1) != 0 for x in spans
    )
    least, most = np.array(SETTINGS.by_user_baskets) * count / np.count_nonzero(starts_basket)
    default = int(np.clip(SETTINGS.by_user_share * count, min(least, max(count // 10, 1)), most))
    size = config.validation_size or default
    user_order = np.random.default_rng(config.seed).random(samples.user_ids.size)

    def turns(span: slice) -> np.ndarray:
        """The whole part counts baskets back from the user's last; the fraction orders users."""
        users, baskets = samples.users[span], starts_basket[span].cumsum()
        return baskets[samples.starts[users + 1] - 1 - span.start] - baskets + user_order[users]

    # An event with no history says nothing about sequences, so it is never held out.
    eligible = scratch.array(samples.earlier[x] > 0 for x in spans)
    if not eligible.any():
        raise DienError(
            "No user has two usable events, one after the other, so there is no sequence to "
            "learn from. Check the events table's user_id and timestamp columns. If another "
            "column orders events of equal time, name it with --column tiebreak=NAME."
        )
    if unseen is not None:
        unseen = scratch.array(eligible[x] & unseen[x] for x in spans)
        if np.count_nonzero(unseen) >= SETTINGS.enough_unseen:
            eligible, size = unseen, _at_most_half_unseen(size, unseen)
    last_turn = scratch.sorted(turns(x)[eligible[x]] for x in spans)[:size][-1]
    return _split(samples, scratch.array(eligible[x] & (turns(x) <= last_turn) for x in spans))


def _at_most_half_unseen(size: int, unseen: Mask | None) -> int:
    count = 0 if unseen is None else int(np.count_nonzero(unseen))
    return min(size, count // 2) if count >= SETTINGS.enough_unseen else size


def _split(samples: Samples, held_out: Mask) -> Split:
    training = samples.scratch.array(where(~mask for mask in parts(held_out)))
    if len(training) < 2:
        raise DienError(
            f"Only {len(training)} of {len(samples):,} samples are left to train on after "
            "holding out the latest. Bring more data, or lower validation_size."
        )
    return training, samples.scratch.array(where(parts(held_out)))
