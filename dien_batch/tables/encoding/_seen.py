"""What training saw, which later inputs and later models are compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dien_batch.tables.columns._vocabulary import Indices

HISTORY = "history"
"""The key in `unknown_rates` for the items of the events."""
LASTING_ITEMS = "lasting_items"
"""The key for the share of the latest events whose item occurs in the log's first half."""
_MIN_LASTING_SHARE = 0.25  # news has 0.01, and music, films and shops mostly have 0.45 or more


@dataclass(frozen=True)
class SeenInTraining:
    """The training baseline of a model."""

    unknown_rates: Mapping[str, float] = field(default_factory=dict)
    """Each field's share of unknown values, under the names of `Encoders.count_unknown`."""
    event_sample: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The result of `sample_events`. Empty if the model did not record one."""
    baseline: Sequence[float] = ()
    """A logistic regression of the first label on the signals alone: its weights, then its bias."""

    @property
    def items_are_long_lived(self) -> bool | None:
        """Whether the log's items stay in use for long, unlike news. None if not recorded."""
        share = self.unknown_rates.get(LASTING_ITEMS)
        return None if share is None else share >= _MIN_LASTING_SHARE
