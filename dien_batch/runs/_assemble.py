"""Making a run from weights that were trained elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dien_batch._config import Config
from dien_batch.manifests import Provenance, Step
from dien_batch.runs._network import build_model
from dien_batch.runs._run import Run
from dien_batch.tables import Catalog, Encoders, FeatureSpec, Field


@dataclass(frozen=True)
class EmbeddedField:
    """A field of items or of users, with its trained vectors."""

    field: Field
    codes: Tensor
    """[items or users, slots]: each one's rows in `table`. Row 0 of both is the unknown one."""
    table: Tensor
    """[field.size, embedding_size]"""


def assemble_run(
    config: Config,
    items: Sequence[EmbeddedField],
    profile: Sequence[EmbeddedField],
    weights: Mapping[str, Tensor],
) -> Run:
    """
    Args:
        items: the item id, then each item feature.
        weights: all but the embeddings, under the names of `DIEN.state_dict`.
    """
    fields = [each.field for each in items]
    catalog = Catalog(fields[0].values, fields, [each.codes.numpy() for each in items], {})
    spec = FeatureSpec(config.columns, config.model.max_history)
    encoders = Encoders(spec, catalog.items, [each.field for each in profile])
    weights = dict(weights)
    for group, embedded in [("items.fields", items), ("profile", profile)]:
        weights |= {f"{group}.tables.{i}.weight": each.table for i, each in enumerate(embedded)}
    with torch.random.fork_rng(devices=[]):
        model = build_model(config.model, catalog, encoders)
    model.load_state_dict(weights)
    provenance = Provenance(steps=(Step(command="recbole"),))
    return Run(config, catalog, encoders, model.eval(), [], 0, provenance=provenance)
