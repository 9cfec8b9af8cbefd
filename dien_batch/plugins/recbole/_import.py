"""Turning a checkpoint of the plugin, or of RecBole's own DIEN, into a run that scores alike."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from recbole.data.interaction import Interaction
from recbole.utils import FeatureType
from torch import Tensor, nn

from dien_batch._config import ModelConfig
from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.output import writing_model
from dien_batch.plugins.recbole._features import (
    EmbeddedFeature,
    make_run,
    model_settings,
    read_features,
)
from dien_batch.plugins.recbole._model import DIENBatch, run_of
from dien_batch.plugins.recbole._weights import translate_weights
from dien_batch.runs import Run, RunManifest
from dien_batch.scoring import TOLERANCES, largest_difference

# The order in which RecBole joins an item's or a user's vectors.
_TYPES = [FeatureType.TOKEN, FeatureType.TOKEN_SEQ, FeatureType.FLOAT, FeatureType.FLOAT_SEQ]
_COMPARED_ROWS = 256
_log = logging.getLogger(__name__)


@torch.no_grad()
def import_checkpoint(file: Path, output: PathLike, overwrite: bool) -> None:
    """It unpickles `file`, which can run any code."""
    with (
        writing_model(RunManifest, Location.parse(output), overwrite) as writer,
        # Importing RecBole's models turns anomaly detection on for the whole process.
        torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()),
        torch.random.fork_rng(devices=[]),
    ):
        writer.publish(_load(file).to_files())


def _load(file: Path) -> Run:
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=False)
        settings, model_class = checkpoint["config"], checkpoint["config"].model_class
        state, others = checkpoint["state_dict"], checkpoint["other_parameter"]
    except Exception as error:  # a pickle can fail in any way
        raise DienError(
            f"{file} is not a whole RecBole checkpoint ({error}). Give the "
            ".pth file that RecBole's trainer saved."
        ) from error
    if model_class is DIENBatch:
        if not others:
            raise DienError(
                f"{file} holds no ids, as it is from dien-batch 0.1.0. Load it with "
                "`Trainer.resume_checkpoint`, and call the model's `save_run`."
            )
        return run_of(settings, state, **others)

    from recbole.model.sequential_recommender.dien import DIEN as RecBoleDIEN

    if model_class is not RecBoleDIEN:
        name = f"{model_class.__module__}.{model_class.__name__}"
        raise DienError(f"{file} holds the model {name}. Only DIEN and DIENBatch can be imported.")
    config = ModelConfig(attention="mlp", state_bias=True, auxiliary="off").updated(
        model_settings(settings) | {"attention_sizes": settings["mlp_hidden_size"]},
        f"the settings of {file} (max_history is MAX_ITEM_LIST_LENGTH)",
    )
    settings["device"] = torch.device("cpu")
    theirs = RecBoleDIEN(settings, others["embedding_layer"].dataset)
    theirs.load_state_dict(state)
    return _translate(theirs.eval(), settings, config)


def _translate(theirs: Any, settings: Any, config: ModelConfig) -> Run:
    """RecBole's own DIEN as a run, which must give the same scores."""
    items, users = (list(_embedded(theirs.embedding_layer, side)) for side in ("item", "user"))
    run = make_run(settings, config, items, users, translate_weights(theirs))

    difference = _compare(theirs, run, users)
    if difference > TOLERANCES["fp32"]:
        raise DienError(
            f"The imported model differs from RecBole's by {difference:.1e}, so no run was "
            "written. Was RecBole's code changed, or did training diverge?"
        )
    _log.info("Largest difference from RecBole: %.1e over %d rows.", difference, _COMPARED_ROWS)
    return run


def _embedded(layer: Any, side: str) -> Iterator[EmbeddedFeature]:
    """The "item" or "user" features. RecBole's layer computes the vectors, so they are exact."""
    features = sorted(read_features(layer.dataset, side), key=lambda each: _TYPES.index(each.type))
    ids, nobody = torch.arange(len(features[0].tokens)), torch.zeros(1, dtype=torch.int64)
    chunks = []
    for chunk in ids.split(65_536):
        parts = layer(nobody, chunk[None]) if side == "item" else layer(chunk, nobody[None])
        joined = torch.cat([part[side] for part in parts if part[side] is not None], dim=-2)
        chunks.append(joined.reshape(len(chunk), len(features), -1))

    tables: list[Tensor | None] = [
        *layer.token_embedding_table[side].embedding.weight.split(layer.token_field_dims[side])
    ]
    if layer.pooling_mode == "mean":
        # The mean of an empty list is zero in RecBole. Ours is row 0, so that is set to zero.
        lists = layer.token_seq_embedding_table[side].parameters()
        tables += [nn.functional.pad(table[1:], (0, 0, 1, 0)) for table in lists]
    tables += [None] * (len(features) - len(tables))

    for feature, vectors, table in zip(features, torch.cat(chunks).unbind(1), tables, strict=True):
        if layer.pooling_mode == "max" and feature.type in _TYPES[1::2]:
            # The maximum of an empty list is about -1e9 in RecBole, which leaves no precision.
            empty = vectors.amax(dim=1) < -1e8
            if empty[1:].any():
                raise DienError(
                    f"Feature {feature.name!r} has empty lists, which pooling_mode 'max' turns "
                    "into -1e9. That cannot be carried over; retrain with 'mean' or 'sum'."
                )
            vectors = vectors.masked_fill(empty[:, None], 0)
        yield EmbeddedFeature(feature, vectors, table)


def _compare(theirs: Any, run: Run, user_features: Sequence[EmbeddedFeature]) -> float:
    """The largest difference between the two models' scores on random rows."""
    random, steps = torch.Generator().manual_seed(0), run.config.model.max_history

    def draw(above: int, *shape: int) -> Tensor:
        return torch.randint(1, above, (_COMPARED_ROWS, *shape), generator=random)

    users, lengths = draw(len(user_features[0].vectors)), draw(steps + 1)
    history, items = draw(theirs.n_items, steps), draw(theirs.n_items)
    columns = {
        theirs.USER_ID: users,
        theirs.ITEM_SEQ: history,
        theirs.NEG_ITEM_SEQ: history,
        theirs.ITEM_SEQ_LEN: lengths,
        theirs.ITEM_ID: items,
    }
    profile = [
        users if field.spec.kind == "id" else embedded.feature.values[users]
        for field, embedded in zip(run.encoders.profile, user_features, strict=True)
    ]
    inputs = {"history": history, "lengths": lengths, "candidates": items[:, None]}
    ours = run.model(**inputs, profile=torch.stack(profile, dim=1))[0]
    return largest_difference(ours[:, 0].numpy(), theirs.predict(Interaction(columns)).numpy())
