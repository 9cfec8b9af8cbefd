"""Our network behind RecBole's model interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.utils import FeatureType, InputType
from torch import Tensor, nn

from dien_batch._config import Features, ModelConfig
from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.model import ClickDIEN, FieldEmbedding, ItemEmbedding, Sizes
from dien_batch.plugins.recbole._features import (
    EmbeddedFeature,
    Feature,
    make_run,
    model_settings,
    read_features,
)
from dien_batch.runs import Run
from dien_batch.tables import Field, pack_grids
from dien_batch.training import Group, batch_loss

_CPU_CELLS, _GPU_CELLS = 8192, 131_072  # users x candidates in one call of the network


class DIENBatch(SequentialRecommender):
    """Our click model, to which RecBole gives the defaults and data of its own DIEN.

    The name differs from DIEN, since RecBole looks a model up by name even when given its class.

    It reads `embedding_size`, `mlp_hidden_size`, `dropout_prob`, `gru_type` and `alpha`. The key
    `dien_batch` may hold any of our own [model] settings.
    """

    input_type = InputType.POINTWISE

    def __init__(self, config: Any, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self._settings = config
        self._items, self._users = read_features(dataset, "item"), read_features(dataset, "user")
        self._network = _build(config, self._items, self._users)
        self.register_buffer("_profiles", _profiles(self._users), persistent=False)
        for module in self._network.modules():
            if isinstance(module, nn.Embedding):
                # RecBole's learning rate is low. Before a batch norm, small vectors learn faster.
                nn.init.normal_(module.weight, std=0.01)

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        # RecBole repeats the batch once for each negative. The copies share one history here.
        sampling = self._settings["train_neg_sample_args"]
        copies = 1 if sampling["distribution"] == "none" else 1 + sampling["sample_num"]
        keys = self._history_keys(interaction)
        if not torch.equal(keys, keys[: len(keys) // copies].repeat(copies, 1)):
            copies = 1
        cells = torch.arange(len(keys), device=keys.device).view(copies, -1).T
        inputs = self._inputs(interaction, cells[:, 0], interaction[self.ITEM_ID][cells])
        labels = interaction[self._settings["LABEL_FIELD"]][cells].float()
        name, history = self._settings["NEG_PREFIX"] + self.ITEM_SEQ, inputs["history"]
        if name in interaction:
            negatives = interaction[name][cells[:, 0], : history.shape[1]]
        else:  # pre-split lists come without negative histories
            negatives = torch.randint_like(history, 1, self.n_items)
        for module in self._network.modules():
            if isinstance(module, nn.BatchNorm1d):  # a last batch of one row has no statistics
                module.train(self.training and len(interaction) > 1)
        return batch_loss(
            self._network, [Group(inputs, labels[..., None], negatives)], self._settings["alpha"]
        )

    def predict(self, interaction: Interaction) -> Tensor:
        """[rows] probabilities. Neighboring rows with one history share its extractor."""
        keys = self._history_keys(interaction)
        groups = torch.unique_consecutive(keys, dim=0, return_inverse=True)[1].cpu().numpy()
        lengths = interaction[self.ITEM_SEQ_LEN].cpu().numpy()
        scores = torch.empty(len(keys), device=keys.device)
        for grid in pack_grids(groups, lengths, self._max_cells):
            cells = torch.from_numpy(grid).to(keys.device)
            inputs = self._inputs(interaction, cells[:, 0], interaction[self.ITEM_ID][cells])
            scores[cells] = self._network(**inputs)[0]
        return scores

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        """[rows, items] probabilities, with each row's extractor run once."""
        items = torch.arange(self.n_items, device=self._profiles.device)
        order = interaction[self.ITEM_SEQ_LEN].argsort()
        scores = torch.empty(len(order), self.n_items, device=items.device)
        for rows in order.split(max(self._max_cells // self.n_items, 1)):
            inputs = self._inputs(interaction, rows, items.expand(len(rows), -1))
            scores[rows] = self._network(**inputs)[0]
        return scores

    def save_run(self, output: PathLike, *, overwrite: bool = False) -> None:
        """Store the present weights as a run, which `dien-batch export` takes."""
        self.as_run().save(Location.parse(output), overwrite)

    def as_run(self) -> Run:
        return run_of(self._settings, self.state_dict(), **self.other_parameter())

    def other_parameter(self) -> dict[str, list[Feature]]:
        """RecBole stores this in each checkpoint, so importing one needs no data set."""
        return {"items": self._items, "users": self._users}

    def load_other_parameter(self, _: Any) -> None:
        """Nothing to do: the constructor has read the features from the data set."""

    @property
    def _max_cells(self) -> int:
        return _GPU_CELLS if self._profiles.is_cuda else _CPU_CELLS

    def _history_keys(self, interaction: Interaction) -> Tensor:
        """[rows, 2 + steps]: equal for the rows that have the same user and history."""
        return torch.column_stack(
            [interaction[name] for name in (self.USER_ID, self.ITEM_SEQ_LEN, self.ITEM_SEQ)]
        )

    def _inputs(
        self, interaction: Interaction, rows: Tensor, candidates: Tensor
    ) -> dict[str, Tensor]:
        """The network's inputs for these rows' histories, and candidates [rows, candidates]."""
        lengths = interaction[self.ITEM_SEQ_LEN][rows]
        steps = max(int(lengths.max()), 1)  # later ones are padding in every row
        return {
            "history": interaction[self.ITEM_SEQ][rows, :steps],
            "lengths": lengths,
            "candidates": candidates,
            "profile": self._profiles[interaction[self.USER_ID][rows]],
        }


DIEN = DIENBatch
"""Its public name, under which earlier checkpoints also refer to it."""


@torch.no_grad()
def run_of(
    settings: Any, state: Mapping[str, Tensor], items: Sequence[Feature], users: Sequence[Feature]
) -> Run:
    """The run of a `DIENBatch` with this `state_dict` and `other_parameter`."""
    with torch.random.fork_rng(devices=[]):
        network = _build(settings, items, users).eval()
    weights = {name.removeprefix("_network."): tensor.cpu() for name, tensor in state.items()}
    network.load_state_dict(weights)
    assert isinstance(network.items, ItemEmbedding)
    embedded_items = _embedded(items, network.items.fields, network.items.codes)
    embedded_users = _embedded(users, network.profile, _profiles(users))
    return make_run(settings, network.config, embedded_items, embedded_users, weights)


def _build(settings: Any, items: Sequence[Feature], users: Sequence[Feature]) -> ClickDIEN:
    (item_codes, item_sizes), (user_codes, user_sizes) = _encode(items), _encode(users)
    slots = [codes.shape[1] for codes in user_codes]
    sizes = Sizes(item_codes, item_sizes, user_sizes, profile_slots=slots)
    return ClickDIEN(sizes, **dict(_model_config(settings)))


def _model_config(config: Any) -> ModelConfig:
    if config["pooling_mode"] != "mean":
        raise DienError(f"pooling_mode {config['pooling_mode']!r} is not supported. Use 'mean'.")
    theirs = model_settings(config) | {"dropout": config["dropout_prob"]}
    model = ModelConfig(auxiliary="softmax", head_norm=True).updated(theirs, "RecBole's config")
    model = model.updated(config["dien_batch"] or {}, "dien_batch of RecBole's config")
    if model.task != "click":
        raise DienError('RecBole cannot train auxiliary = "next_item". Use `dien-batch train`.')
    for name in ("time", "signals", "similarity"):
        if getattr(model, name):
            raise DienError(f"RecBole cannot train {name} = true. Use `dien-batch train`.")
    return model


def _encode(features: Sequence[Feature]) -> tuple[list[Tensor], list[int]]:
    """For each feature, every id's codes [ids, slots], and the size of its embedding table."""
    codes, sizes = [], []
    for feature in features:
        if feature.type == FeatureType.FLOAT_SEQ:
            raise DienError(
                f"Feature {feature.name!r} is a float_seq, which is not supported. "
                "Take it out of numerical_features."
            )
        if feature.type == FeatureType.FLOAT:
            # RecBole stores (value, 1), or (1, bucket) if it has discretized it. Row 0 is [PAD].
            numbers = pa.chunked_array([np.append(np.nan, feature.values[1:].prod(dim=1))])
            field = Field.fit(
                feature.name, "number", numbers, np.ones(len(numbers), int), Features()
            )
            codes.append(torch.from_numpy(field.encode(numbers)))
            sizes.append(field.size)
        else:
            codes.append(feature.values.view(len(feature.values), -1))
            sizes.append(len(feature.tokens))
    return codes, sizes


def _profiles(users: Sequence[Feature]) -> Tensor:
    """[users, slots of all features]: the input `profile` of every user."""
    return torch.cat(_encode(users)[0], dim=1)


def _embedded(
    features: Sequence[Feature], fields: FieldEmbedding, codes: Tensor
) -> list[EmbeddedFeature]:
    vectors = fields(codes).chunk(len(features), dim=1)
    return list(map(EmbeddedFeature, features, vectors, fields.tables.parameters()))
