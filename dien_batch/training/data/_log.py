"""The events and the samples in time, before anything is learned from them."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.retrieval import Timeline
from dien_batch.runs import Run
from dien_batch.tables import Clock, Indices, Mask, ShardedHistories, Timing, time_parts, where
from dien_batch.training.data._cutoffs import scoring_period
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import Samples


@dataclass(frozen=True)
class Log:
    """What a task decides its split by."""

    histories: ShardedHistories
    samples: Samples
    timeline: Timeline
    timing: Timing | None
    """None if the model does not see time."""
    unseen: Mask | None
    """[samples]: those later than all that a warm start has learned, if that can be told."""
    period: float
    """How often the samples' job runs, in seconds. 0 gives each sample its exact history."""
    latest_event: str | None
    """Over this run and the one that it starts from; None if any of their times is not known."""

    @classmethod
    def of(cls, tables: Tables, config: Config, clock: Clock, earlier: Run | None) -> "Log":
        histories, samples = tables.histories, tables.samples
        if earlier and config.model.time and earlier.config.model.time:
            timing = earlier.encoders.timing
        else:
            timing = Timing.fit(histories.sample(), clock)
        return cls(
            histories,
            samples,
            Timeline.of(histories, timing, histories.scratch),
            timing if config.model.time else None,
            _unseen_by(earlier, samples, clock),
            scoring_period(config, samples.times, timing),
            _latest_event(tables, earlier, clock),
        )


def events_before(histories: ShardedHistories, samples: Samples, chosen: Indices) -> Indices:
    """The positions of the events before all of the chosen impressions."""
    if samples.labels is None:
        return np.empty(0, np.int64)
    ends = histories.starts[1:]
    if samples.times:
        first = samples.times.take(chosen[[samples.times.floats()[chosen].argmin()]])
        ends = histories.ends_before(np.arange(histories.users.size), first)
    masks = (np.arange(x.start, x.stop) < ends[histories.owners[x]] for x in histories.spans)
    return histories.scratch.array(where(masks))


def _unseen_by(earlier: Run | None, samples: Samples, clock: Clock) -> Mask | None:
    if earlier is None or earlier.latest_event is None or samples.times is None:
        return None
    with suppress(DienError):  # the two logs keep time in different ways
        latest = clock.parse(earlier.latest_event, "the run's latest event")
        return samples.scratch.array(part.after(latest) for part in time_parts(samples.times))
    return None


def _latest_event(tables: Tables, earlier: Run | None, clock: Clock) -> str | None:
    texts = [times and times.latest() for times in (tables.histories.times, tables.samples.times)]
    texts += [earlier.latest_event] if earlier else []
    if None in texts:
        return None
    with suppress(DienError):
        return clock.read(pa.chunked_array([texts]), "the latest events").latest()
    return None
