"""RecBole's settings and features in our terms, and the run that is made from them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from recbole.data.dataset import Dataset
from recbole.utils import FeatureType
from torch import Tensor

from dien_batch._config import Columns, Config, Features, ModelConfig
from dien_batch._errors import DienError
from dien_batch.manifests import Provenance, Step
from dien_batch.runs import Run, build_model
from dien_batch.tables import (
    Catalog,
    Encoders,
    FeatureSpec,
    Field,
    FieldSpec,
    Kind,
    Vocabulary,
    canonical_ids,
)

_EVOLUTIONS = {"AUGRU": "augru", "AGRU": "agru", "AIGRU": "aigru", "GRU": "two_grus"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feature:
    """One column of the item or user table. RecBole's index 0, [PAD], is our unknown entry.

    Checkpoints hold it as a pickle, so its module and its name must stay.
    """

    name: str
    type: FeatureType
    values: Tensor
    """For each item or user: a token's index, a row of them, or numbers."""
    tokens: Sequence[str]


class EmbeddedFeature(NamedTuple):
    """A feature with the vectors that were trained for it."""

    feature: Feature
    vectors: Tensor
    """[items or users, embedding_size]: what the network gets for each of them."""
    table: Tensor | None
    """[tokens, embedding_size], if a vector is the mean of its tokens' rows in this."""


def read_features(dataset: Dataset, side: str) -> list[Feature]:
    """The columns of the "item" or "user" table that RecBole's DIEN would use, the id first."""
    table = dataset.get_item_feature() if side == "item" else dataset.get_user_feature()
    return [
        Feature(
            name, dataset.field2type[name], table[name].cpu(), dataset.field2id_token.get(name, ())
        )
        for name in table.columns
        if dataset.field2type[name] in (FeatureType.TOKEN, FeatureType.TOKEN_SEQ)
        or name in dataset.config["numerical_features"]
    ]


def model_settings(settings: Any) -> dict[str, Any]:
    """Our [model] settings for those of RecBole that its DIEN and ours both read."""
    if (gru_type := settings["gru_type"]) not in _EVOLUTIONS:
        raise DienError(f"gru_type {gru_type!r} is not supported. Use {', '.join(_EVOLUTIONS)}.")
    return {
        "embedding_size": settings["embedding_size"],
        "max_history": settings["MAX_ITEM_LIST_LENGTH"],
        "evolution": _EVOLUTIONS[gru_type],
        "head_sizes": settings["mlp_hidden_size"],
    }


def make_run(
    settings: Any,
    model_config: ModelConfig,
    items: Sequence[EmbeddedFeature],
    users: Sequence[EmbeddedFeature],
    weights: Mapping[str, Tensor],
) -> Run:
    """A run from RecBole's `settings`, the embeddings, and all other `weights` under our names."""
    columns = Columns(
        user_id=settings["USER_ID_FIELD"],
        item_id=settings["ITEM_ID_FIELD"],
        timestamp=settings["TIME_FIELD"],
        label=settings["LABEL_FIELD"],
    )
    config = Config(columns=columns, model=model_config, features=Features(user_id=True))
    of_items = [_as_field(each, items[0].feature, allows_lists=True) for each in items]
    of_users = [_as_field(each, users[0].feature, allows_lists=False) for each in users]
    fields, codes, item_tables = zip(*of_items, strict=True)
    profile, _, profile_tables = zip(*of_users, strict=True)
    catalog = Catalog(fields[0].values, list(fields), [each.numpy() for each in codes], {})
    spec = FeatureSpec(columns, model_config.max_history)
    encoders = Encoders(spec, catalog.items, list(profile))

    weights = dict(weights)
    for group, tables in [("items.fields", item_tables), ("profile", profile_tables)]:
        weights |= {f"{group}.tables.{i}.weight": table for i, table in enumerate(tables)}
    with torch.random.fork_rng(devices=[]):
        model = build_model(model_config, catalog, encoders)
    model.load_state_dict(weights)
    provenance = Provenance(steps=(Step(command="recbole"),))
    return Run(config, catalog, encoders, model.eval(), [], 0, provenance=provenance)


def _as_field(
    embedded: EmbeddedFeature, ids: Feature, allows_lists: bool
) -> tuple[Field, Tensor, Tensor]:
    """Our field for a feature, each id's codes [ids, slots] in it, and its embedding table.

    A token becomes a category, and a list of tokens a list, so that new ids get their vectors too.
    What our fields cannot compute exactly is stored as a finished vector for each known id.
    """
    feature, vectors, table = embedded
    if feature is not ids:
        if table is not None and feature.type == FeatureType.TOKEN:
            return _field(feature, "category", feature), feature.values[:, None], table
        is_list = allows_lists and feature.type == FeatureType.TOKEN_SEQ
        if table is not None and is_list and not _has_repeats(feature.values):
            return _field(feature, "list", feature), feature.values, table
        _log.info("%s is stored for each known %s; new ones go without it.", feature.name, ids.name)
    return _field(feature, "id", ids), torch.arange(len(ids.tokens))[:, None], vectors


def _field(feature: Feature, kind: Kind, keys: Feature) -> Field:
    """A field of the feature's name, whose vocabulary is the tokens of `keys`."""
    tokens = pa.array(np.asarray(keys.tokens[1:], str), pa.string())
    vocabulary = Vocabulary(canonical_ids(tokens, keys.name))
    return Field(FieldSpec(name=feature.name, kind=kind), vocabulary)


def _has_repeats(lists: Tensor) -> bool:
    """Our lists are sets, and RecBole's count a repeated token twice."""
    ordered = lists.sort(dim=1).values
    return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != 0)).any())
