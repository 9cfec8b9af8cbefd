"""What a model reads from the tables, apart from its vocabularies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dien_batch._config import Columns, Recipe, Settings, TaskName
from dien_batch.tables._legacy import Legacy
from dien_batch.tables.columns._times import Clock, TimeUnit
from dien_batch.tables.events._timing import Timing

MIN_ACTION_RATE = 0.02


class Action(Settings):
    """A value of an event field that is counted separately, such as a click."""

    field: int
    index: int
    """The number of the event field, and the index of the value in it."""
    usual_rate: float
    """Its share of training's latest events, and at least `MIN_ACTION_RATE`."""


@dataclass(frozen=True)
class FeatureSpec:
    """Which columns, signals and labels a model has, and how it reads time."""

    columns: Columns
    """The column names used in training, which are the defaults in scoring."""
    max_history: int
    task: TaskName = "click"
    timing: Timing | None = None
    """None if the model does not see time."""
    signals: Mapping[str, int] = field(default_factory=dict)
    """The signals' names in order, each with its number of columns."""
    actions: Sequence[Action] = ()
    labels: Sequence[str] = ()
    """The label columns, if the model learned from impressions."""
    scored_every: float = 0
    """In seconds, the period of the jobs that it was trained for. 0 is for exact histories."""
    basket_size: float = 1
    """The mean number of events in a basket. At 1, events with equal times are a sequence."""
    reads_only_clicks: bool = False
    """Whether training's log surely had no unclicked impressions. Then no later log may."""
    ranker_width: int = 48
    recipe: Recipe = field(default_factory=Recipe)
    legacy: Legacy = field(default_factory=Legacy)

    @property
    def signal_columns(self) -> list[str]:
        return [name for name, width in self.signals.items() for _ in range(width)]

    @property
    def has_baskets(self) -> bool:
        return self.basket_size > 1

    @property
    def filters_clicks(self) -> bool:
        """Whether to drop a log's unclicked rows. That needs a model that learned from labels."""
        return self.reads_only_clicks and bool(self.labels)

    def clock(self, unit: TimeUnit | None, zone: str | None) -> Clock:
        """How to read times: by a command's flags, or else by those of training."""
        return Clock(unit or self.recipe.time_unit, zone or self.recipe.time_zone)
