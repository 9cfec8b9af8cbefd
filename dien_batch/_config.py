"""The config file's sections, their presets, and the recipe that training stores with a model."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dien_batch._errors import DienError, did_you_mean

TEMPERATURE = 0.14
"""A next-item model's affinity starts as a cosine divided by this. Retrieval uses it too."""
ITEM_LENGTH = 4.0
"""The norm of every item's vector, in a model that sums an item's fields. `refresh` uses it too."""
DAY = 86_400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}


class Settings(BaseModel):
    """The base of all settings: immutable, validated, and refusing unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                hint = did_you_mean(key, cls.model_fields)
                known = ", ".join(cls.model_fields)
                raise ValueError(f"unknown key {key!r}.{hint} The keys are {known}")
        return values

    def updated(self, changes: Mapping[str, Any], source: str) -> Self:
        """A validated copy with nested `changes`; `source` says where the user wrote them."""
        if not isinstance(changes, Mapping):
            raise DienError(f"In {source}: give a mapping of keys to values, not {changes!r}.")
        try:
            return self.model_validate(_merge(self.model_dump(), changes))
        except ValidationError as error:
            raise DienError(f"In {source}: {first_problem(error)}.") from error


class Columns(Settings):
    """What the user's tables call each column."""

    user_id: str = "user_id"
    item_id: str = "item_id"
    timestamp: str = "timestamp"
    history: str = "history"
    """A list of item ids, oldest first, in tables with one row per user."""
    tiebreak: str | None = None
    """Orders a user's events that share a timestamp."""
    label: str = "label"
    score: str = "score"
    rank: str = "rank"
    explanation: str = "explanation"


class Features(Settings):
    """Which columns the model learns from. For `item` and `user`, None means all of a table's."""

    item: tuple[str, ...] | None = None
    user: tuple[str, ...] | None = None
    context: tuple[str, ...] | None = None
    """Columns of the samples. Only the listed ones are used, since others may leak the label."""
    event: tuple[str, ...] = ()
    """Columns of the events and histories. Only the listed ones are used."""
    text: tuple[str, ...] = ()
    """Item columns that are prose."""
    user_id: bool = False
    """Learn a vector for each user."""
    numeric: tuple[str, ...] = ()
    """Columns that are quantities although they hold whole numbers."""
    categorical: tuple[str, ...] = ()
    """Columns that are categories although they hold floats."""
    min_count: PositiveInt = 1
    """An id or category that training sees less often is folded into the unknown one."""
    number_buckets: int = Field(default=32, ge=2)


TaskName = Literal["click", "next_item"]
Evolution = Literal["augru", "augru_reference", "agru", "aigru", "two_grus", "din", "pooled"]


class ModelConfig(Settings):
    """The defaults are the paper's model. docs/model.md explains each setting."""

    embedding_size: PositiveInt = 18
    """The width of each field's embedding."""
    state_width: PositiveInt | None = None
    """The width of the recurrent state. None makes it as wide as a behavior's embedding."""
    extractor_width: PositiveInt | None = None
    """Gives the extractor a width of its own, and a residual block. None is the paper's GRU."""
    max_history: int = Field(default=50, ge=1, le=1000)
    evolution_steps: PositiveInt | None = None
    """The layers after the extractor read only this many latest events. None means all."""
    learns_temperature: bool = False
    """Learn the temperature that divides a next-item model's cosine."""
    time: bool = False
    """Give the network the gaps between events, and their ages at the as-of time."""
    signals: bool = False
    """Give a click model's head the counted signals, and learn from the log's actions too."""
    similarity: bool = False
    """Give a click model's attention and head the cosine of the target and each behavior."""
    evolution: Evolution = "augru"
    attention: Literal["bilinear", "mlp"] = "bilinear"
    attention_sizes: tuple[PositiveInt, ...] = Field(default=(80, 40), min_length=1)
    """The hidden layers of MLP attention."""
    reset_gate: Literal["after", "before"] = "after"
    state_bias: bool = False
    """Give the evolution's Uc h a bias of its own, under the reset gate, as PyTorch's GRU does."""
    gate_bias: float | None = None
    """The starting bias of reset and update gates. None leaves it small and random."""
    auxiliary: Literal["off", "inner_product", "mlp", "softmax", "next_item"] = "inner_product"
    """`next_item` makes it a model of the next item, with an interest vector and a ranker."""
    head_sizes: tuple[PositiveInt, ...] = (200, 80)
    head_extras: Literal["none", "history_sum", "attended"] = "none"
    head_norm: bool = False
    """Batch norm on the head's input."""
    activation: Literal["dice", "prelu"] = "dice"
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The dropout rate of the embeddings."""
    unknown_rate: float = Field(default=0.02, ge=0, lt=1)
    """How often training hides a field or a whole item, so that the unknown entries are learned."""

    @property
    def has_signals(self) -> bool:
        return self.signals or self.auxiliary == "next_item"

    @property
    def task(self) -> TaskName:
        return "next_item" if self.auxiliary == "next_item" else "click"

    @model_validator(mode="after")
    def _check_state_bias(self) -> Self:
        if self.state_bias and self.reset_gate == "before":
            raise ValueError('state_bias needs reset_gate = "after"')
        return self


class TrainingConfig(Settings):
    """How the network is fitted. docs/model.md explains each setting."""

    epochs: PositiveInt = 20
    """The upper limit. Early stopping may end training sooner."""
    patience: PositiveInt = 2
    """Stop after this many epochs that did not improve on validation."""
    batch_size: int = Field(default=512, ge=4)
    learning_rate: float = Field(default=0.003, gt=0)
    negatives: PositiveInt = 4
    """Per event: sampled by popularity, or hard ones under `next_item`. Labels need none."""
    shared_negatives: PositiveInt = 1024
    """Under `next_item`: the sampled items of the softmax, which a batch's targets share."""
    auxiliary_weight: float = Field(default=1.0, ge=0)
    """The paper's alpha."""
    averaging: float = Field(default=0.0, ge=0, lt=1)
    """The decay of the weights' moving average: per epoch, or on samples per 1/20 of an epoch."""
    target_weights: dict[str, dict[str, NonNegativeFloat]] = {}
    """The weight of a target, by a column of the events and its value there. The default is 1."""
    validation_size: PositiveInt | None = None
    """How many samples to hold out. None picks a number from the log's size."""
    labels: tuple[str, ...] = ()
    """The samples' label columns. The first gives `score`. Empty means `columns.label` alone."""
    scored_every: str | None = None
    """How often the job runs, such as 1d, or 0 for before each event. None infers it."""
    daily_events: PositiveInt | None = None
    daily_repeats: PositiveInt | None = None
    """This and `daily_events` override the caps of `Recipe`. None infers them from the log."""
    ignore_time: bool = False
    """Every sample sees its user's whole history, which must then be earlier than all samples."""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of the first label's negatives that the samples have kept."""
    seed: int = Field(default=0, ge=0, lt=2**63)

    @field_validator("scored_every", mode="before")
    @classmethod
    def _check_period(cls, value: object) -> str | None:
        if value is not None and not re.fullmatch(r"0|[0-9]{1,6}[smhdw]", str(value)):
            raise ValueError(f"{value!r} is no period. Write it as 30m, 6h, 1d or 1w, or 0")
        return None if value is None else str(value)

    @property
    def stated_caps(self) -> dict[str, int]:
        return self.model_dump(include={"daily_events", "daily_repeats"}, exclude_none=True)

    @property
    def period(self) -> int | None:
        """`scored_every` in seconds."""
        if self.scored_every is None:
            return None
        if self.scored_every == "0":
            return 0
        return int(self.scored_every[:-1]) * _SECONDS[self.scored_every[-1]]


class Recipe(Settings):
    """How a model counts a log's events. Training infers it once, and stores it with the model.

    Durations are in seconds, or in the log's own steps if its timestamps are only an order.
    """

    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    time_zone: str | None = None
    """This and `time_unit` are training's flags, and the defaults of later commands."""
    scored_every: float | None = 0
    """How often the job runs; 0 for before each event. None for some models of format 3 or less."""
    resolution: float = 0
    """An event that was logged at t happened before t + resolution."""
    day: float = DAY
    half_lives: tuple[float, ...] = ()
    """The half-lives of the item counters. One more counter never decays."""
    pair_half_life: float | None = None
    """The half-life of items' recent co-occurrence. None if the model does not count that."""
    start: float = 0
    """When the log began."""
    daily_pace: float = 0
    """How many events a day the average user has had since `start`."""
    silence: float = DAY
    """If only a few events follow a longer gap than this, their timestamps are taken as wrong."""
    daily_events: int = 50
    daily_repeats: int | None = None
    """The caps on how many of one user's events count in a day: in all, and with one item."""
    target_weights: dict[str, dict[str, float]] = {}
    """As in `TrainingConfig`. An event with a weight of 0 is not a positive."""


class Config(Settings):
    """All settings of a run: one field for each section of the config file."""

    columns: Columns = Columns()
    features: Features = Features()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()


CLICK_DEFAULT = Config(
    model=ModelConfig(
        embedding_size=32,
        state_width=36,
        time=True,
        signals=True,
        similarity=True,
        auxiliary="softmax",
        head_sizes=(128, 64),
        head_extras="attended",
        activation="prelu",
        dropout=0.3,
    ),
    training=TrainingConfig(
        batch_size=1024, learning_rate=0.003, auxiliary_weight=0.1, averaging=0.9
    ),
)
"""This replaces the default preset when training has labelled samples."""

PRESETS = {
    "default": Config(
        model=ModelConfig(
            embedding_size=64,
            state_width=36,
            extractor_width=32,
            evolution_steps=50,
            learns_temperature=True,
            time=True,
            auxiliary="next_item",
            head_sizes=(64, 32),
            activation="prelu",
            dropout=0.5,
        ),
        training=TrainingConfig(
            patience=3,
            batch_size=1024,
            learning_rate=0.005,
            negatives=15,
            auxiliary_weight=3,
            averaging=0.6,
        ),
    ),
    "paper": Config(),
    "reference": Config(
        model=ModelConfig(
            max_history=100,
            evolution="augru_reference",
            attention="mlp",
            reset_gate="before",
            gate_bias=1.0,
            auxiliary="mlp",
            head_extras="history_sum",
        ),
        training=TrainingConfig(batch_size=128, learning_rate=0.001),
    ),
}


def settings_of_size(size: float) -> dict[str, dict[str, Any]]:
    """The changes to the config that `--size` makes. The default preset has size 1."""
    growth = min(max(size, 1), 2)  # for the settings that gain nothing outside this range
    return {
        "model": {
            "embedding_size": 8 * round(8 * size),
            "extractor_width": 4 * round(8 * size * growth),
            "max_history": min(round(50 * max(size, 1)), 200),
            # Vectors are wider, so this keeps the work for each candidate from growing.
            "evolution_steps": round(50 / growth),
            "dropout": round(0.5 / growth, 2),
        },
        "training": {
            "batch_size": round(1024 * growth**2),  # it should hold many sequences, however long
            "shared_negatives": round(512 * (1 + growth)),
        },
    }


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DienError(f"Cannot read {file} as UTF-8 TOML: {error}") from error


def first_problem(error: ValidationError) -> str:
    """The first of pydantic's errors, as `key: message`."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
