"""A run: a trained network with all that is needed to use it, stored without pickle."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from dien_batch._config import Columns, Config, Settings
from dien_batch._formats import Manifest
from dien_batch._storage import Location
from dien_batch.model._dien import DIEN
from dien_batch.tables._catalog import Catalog
from dien_batch.tables._vocabulary import Indices, Vocabulary

_WEIGHTS = "weights.safetensors"
_ITEMS = "items.parquet"
_FIELD = "field-{}.parquet"


class Epoch(Settings):
    number: int
    loss: float
    validation_auc: float


class RunManifest(Manifest):
    KIND = "run"
    FILE = "run.json"
    VERSION = 1
    MADE_BY = "dien-batch train"

    config: Config
    item_features: list[str]
    epochs: list[Epoch]


@dataclass(frozen=True)
class Run:
    """It can score through PyTorch, on the CPU, wherever a bundle's session can."""

    device: ClassVar[str] = "cpu"
    max_cells: ClassVar[int] = 4096

    config: Config
    catalog: Catalog
    model: DIEN
    epochs: list[Epoch]

    def save(self, folder: Location) -> None:
        weights = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        files = {_WEIGHTS: safetensors.torch.save(weights), _ITEMS: self.items.to_parquet()}
        for number, field in enumerate(self.catalog.fields):
            files[_FIELD.format(number)] = field.to_parquet()
        RunManifest.write(
            folder,
            files,
            config=self.config,
            item_features=self.catalog.features,
            epochs=self.epochs,
        )

    @classmethod
    def load(cls, folder: Location) -> "Run":
        manifest = RunManifest.read(folder)
        files = manifest.read_files(folder)
        weights = safetensors.torch.load(files[_WEIGHTS])
        fields = [
            Vocabulary.from_parquet(files[_FIELD.format(number)])
            for number in range(1 + len(manifest.item_features))
        ]
        items = Vocabulary.from_parquet(files[_ITEMS])
        catalog = Catalog(items, fields, manifest.item_features, weights["embedding.codes"].numpy())
        model = build_model(catalog, manifest.config)
        model.load_state_dict(weights)
        return cls(manifest.config, catalog, model.eval(), manifest.epochs)

    @property
    def items(self) -> Vocabulary:
        return self.catalog.items

    @property
    def columns(self) -> Columns:
        return self.config.columns

    @property
    def max_history(self) -> int:
        return self.config.model.max_history

    @torch.inference_mode()
    def compute(
        self, output: str, history: Indices, lengths: Indices, candidates: Indices
    ) -> NDArray[np.float32]:
        scores, attention = self.model(*map(torch.from_numpy, (history, lengths, candidates)))
        return {"scores": scores, "attention": attention}[output].numpy()


def build_model(catalog: Catalog, config: Config) -> DIEN:
    sizes = [field.size for field in catalog.fields]
    return DIEN(torch.from_numpy(catalog.codes), sizes, config.model)
