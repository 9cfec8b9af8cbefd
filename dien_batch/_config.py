"""Settings: column names, the network's shape and how it is trained."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from dien_batch._errors import DienError, did_you_mean


class Settings(BaseModel):
    """Immutable values that refuse a key they do not know."""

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
    item: tuple[str, ...] | None = None
    """Categorical columns of the item table. None means all of them."""


class ModelConfig(Settings):
    embedding_size: PositiveInt = 18
    """Per field. A behavior, and so the state, is as wide as all its fields together."""
    max_history: int = Field(50, ge=1, le=1000)
    """How many of a user's latest events the network sees."""
    head_sizes: tuple[PositiveInt, ...] = (200, 80)
    head_products: bool = False
    """Also give the head the target times the final interest, and times the mean behavior."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On embeddings."""
    unknown_rate: float = Field(0.02, ge=0, lt=1)
    """How often training hides an item or a field, so that the unknown entries are learned."""


class TrainingConfig(Settings):
    epochs: PositiveInt = 20
    """At most; early stopping may end sooner."""
    patience: PositiveInt = 2
    """Stop after this many epochs without a better validation AUC."""
    batch_size: PositiveInt = 512
    learning_rate: float = Field(0.003, gt=0)
    negatives: PositiveInt = 4
    """Per positive, drawn by popularity."""
    auxiliary_weight: float = Field(1.0, ge=0)
    """The paper's alpha."""
    validation_share: float = Field(0.2, gt=0, le=1)
    """The share of users whose latest event is held out."""
    seed: int = Field(0, ge=0, lt=2**63)


class Config(Settings):
    columns: Columns = Columns()
    features: Features = Features()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()


PRESETS = {
    "default": Config(
        model=ModelConfig(head_products=True, dropout=0.2),
        training=TrainingConfig(negatives=8, auxiliary_weight=0.3),
    ),
    "paper": Config(),
}


def load_config(preset: str, file: Path | None) -> Config:
    """A preset, with the settings of a TOML file laid over it."""
    if preset not in PRESETS:
        raise DienError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    if file is None:
        return PRESETS[preset]
    try:
        changes = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DienError(f"Cannot read {file} as UTF-8 TOML: {error}") from error
    return PRESETS[preset].updated(changes, str(file))


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
