"""A run: a trained network with all that is needed to use it, stored without pickle."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from dien_batch._config import ITEM_LENGTH, Config
from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.manifests import REPORT, Epoch, Origin, Provenance, RunManifest
from dien_batch.model import DIEN, ItemEmbedding, NextItemDIEN, PretrainedTable, with_current_names
from dien_batch.output import writing_model
from dien_batch.retrieval import ItemStatistics, ItemVectors, Retriever
from dien_batch.runs._network import build_model
from dien_batch.scoring import ItemEncoder, Probes, largest_difference
from dien_batch.signals import random_signals
from dien_batch.tables import (
    UNKNOWN,
    Arrays,
    Catalog,
    Encoders,
    Floats,
    KeyedTable,
    Vocabulary,
    describe_encoders,
    encoders_from_files,
    encoders_to_files,
    fields_from_files,
    fields_to_files,
    item_values,
    random_inputs,
)

_WEIGHTS = "weights.safetensors"
_CATALOG = "catalog.safetensors"
_PROBES = "probes.json"
# The fields of a `Run` that its manifest stores as they are.
_IN_MANIFEST = "config", "epochs", "kept_epoch", "latest_event", "trained_on", "provenance"
_PROBE_TOLERANCE = 1e-4  # leaves room for another CPU's rounding
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A trained network in memory, with its settings and vocabularies."""

    config: Config
    catalog: Catalog
    encoders: Encoders
    model: DIEN
    epochs: list[Epoch]
    kept_epoch: int
    statistics: ItemStatistics | None = None
    """The counts of the log that it was trained on. A run from RecBole has none."""
    latest_event: str | None = None
    """The time of the latest event or sample that training saw, if it is known."""
    trained_on: Sequence[int] = ()
    """Hashes of a few training events, so that a backtest can tell if the model saw its answers."""
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    origin: Origin | None = None
    """Where it was loaded from."""
    network: type[DIEN] = DIEN
    """`DIEN`, or a user's subclass. Its code is not stored, so `load` must be given it again."""

    def save(self, folder: Location, overwrite: bool = False) -> None:
        with writing_model(RunManifest, folder, overwrite) as writer:
            writer.publish(self.to_files())

    def to_files(self, report: str | None = None) -> dict[str, bytes]:
        weights = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        codes = {
            f"item-{i}": np.ascontiguousarray(field) for i, field in enumerate(self.catalog.codes)
        }
        codes |= {f"vectors-{i}": vectors for i, vectors in self.catalog.vectors.items()}
        files = RunManifest.with_files(
            {
                _WEIGHTS: safetensors.torch.save(weights),
                _CATALOG: safetensors.numpy.save(codes),
                **fields_to_files("item", self.catalog.fields),
                **encoders_to_files(self.encoders),
                **(self.statistics.to_files() if self.statistics else {}),
                **({_PROBES: self.probes().to_json()} if self.provenance.network else {}),
            },
            item_fields=[field.spec for field in self.catalog.fields],
            **{name: getattr(self, name) for name in _IN_MANIFEST},
            **describe_encoders(self.encoders),
        )
        return files if report is None else files | {REPORT: report.encode()}

    @classmethod
    def load(cls, folder: Location, network: type[DIEN] = DIEN) -> "Run":
        if (folder / RunManifest.CHECKPOINT).is_file():
            if not RunManifest.is_in(folder):
                raise DienError(
                    f"The run {folder} is unfinished. Run the same `dien-batch train` again."
                )
            _log.warning(
                f"Training in {folder} is running or was stopped, so this may be the run that it "
                "was to replace. To finish it, run the same `dien-batch train` again."
            )
        manifest, files = RunManifest.read_all(folder)
        config, subclass = manifest.config, manifest.provenance.network
        if (subclass is None) != (network is DIEN):
            raise DienError(
                f"The run {folder} was trained with the subclass {subclass}. Give that as "
                f"`network`, or as --network FILE.py:{subclass}."
                if subclass
                else f"The run {folder} was trained with no subclass. Leave the network out."
            )
        encoders = encoders_from_files(files, manifest, config.columns, config.model.max_history)
        fields = fields_from_files("item", manifest.item_fields, files)
        codes = safetensors.numpy.load(files[_CATALOG])
        catalog = Catalog(
            encoders.items,
            fields,
            [codes[f"item-{i}"] for i in range(len(fields))],
            {i: codes[f"vectors-{i}"] for i in range(len(fields)) if f"vectors-{i}" in codes},
        )
        model = build_model(config.model, catalog, encoders, network)
        differs = DienError(
            f"{network.__name__} is not the network that the run {folder} was trained with. "
            "Give the class as it was then, or train again."
        )
        try:
            model.load_state_dict(with_current_names(safetensors.torch.load(files[_WEIGHTS])))
        except RuntimeError as error:
            raise differs from error
        run = cls(
            catalog=catalog,
            encoders=encoders,
            model=model.eval(),
            statistics=ItemStatistics.from_files(files, encoders),
            origin=Origin.of(folder, manifest),
            network=network,
            **{name: getattr(manifest, name) for name in _IN_MANIFEST},
        )
        if subclass:  # the weights still fit after some changes of code, such as a new activation
            probes = Probes.from_json(files[_PROBES], encoders.inputs)
            for name, expected in probes.outputs.items():
                difference = largest_difference(run.compute(name, probes.inputs), expected)
                if difference > _PROBE_TOLERANCE:
                    raise differs
        return run

    def probes(self) -> Probes:
        """A few random rows with this model's outputs, by which another copy of it is checked."""
        shape = 6, self.encoders.spec.max_history, 8
        inputs = lifelike_inputs(self.encoders, shape, np.random.default_rng(1))
        # A next-item model's scores are mostly tiny. Its lift shows an error that they would hide.
        outputs = [name for name in self.encoders.outputs if name != "attention"]
        return Probes(inputs, {name: self.compute(name, inputs) for name in outputs})

    def with_items(self, table: KeyedTable) -> "Run":
        """The same weights over a newer item table. Items that it lacks have left the catalog."""
        catalog = Catalog.build(self.catalog.fields, table, self.catalog)
        if statistics := self.statistics:
            is_new = catalog.items.translation_to(self.catalog.items) == UNKNOWN
            is_new[UNKNOWN] = False
            statistics = statistics.reindexed(catalog.items).with_typical_counts(is_new)
            statistics = replace(statistics, is_described=catalog.is_described)
        encoders = replace(
            self.encoders,
            items=catalog.items,
            item_features=catalog.matched_features() if self.encoders.item_features else (),
            item_type=table.id_type,
            item_values=item_values(
                catalog.fields, table.ids, table.rows, self.encoders.item_values
            ),
            retired=np.setdiff1d(np.arange(1, catalog.items.size), catalog.items.encode(table.ids)),
        )
        with torch.random.fork_rng(devices=[]):
            model = build_model(self.config.model, catalog, encoders, self.network)
        model.load_state_dict(self.model.state_dict())
        return replace(
            self, catalog=catalog, encoders=encoders, model=model.eval(), statistics=statistics
        )

    def retriever(self) -> Retriever | None:
        if self.statistics is None:
            return None
        vectors = item_vectors(self.model, self.statistics)
        return Retriever(self.statistics, vectors, self.encoders.item_features)

    @torch.no_grad()
    def item_encoder(self) -> ItemEncoder | None:
        """What `refresh` needs to embed new items. None without item features or signals."""
        (ids, *features), embedding = self.catalog.fields, self.model.items
        if not (features and self.encoders.spec.signals):
            return None
        assert isinstance(embedding, ItemEmbedding)
        # Of the ids' table, only the unknown row is kept, since a new item has no other.
        tables = [
            torch.vstack([x.unknown, x.project.weight.T * x.scale])
            if isinstance(x, PretrainedTable)
            else x.get_parameter("weight")[: None if number else 1]
            for number, x in enumerate(embedding.fields.tables)
        ]
        fields = [replace(ids, values=Vocabulary.of()), *features]
        return ItemEncoder(fields, [x.detach().numpy() for x in tables], embedding.adds_fields)

    @torch.inference_mode()
    def compute(self, output: str, inputs: Arrays) -> Floats:
        """One of the model's outputs, for one grid of users x candidates."""
        outputs = self.model(**{name: torch.from_numpy(x) for name, x in inputs.items()})
        return dict(zip(self.encoders.outputs, outputs, strict=True))[output].numpy()


@torch.no_grad()
def item_vectors(model: DIEN, statistics: ItemStatistics) -> ItemVectors | None:
    """Unit vectors for retrieval. None for a model that has no interest vector to search with."""
    if not isinstance(model, NextItemDIEN):
        return None
    items = torch.arange(len(statistics.counts), device=model.head.output.weight.device)
    parts = [(model.items(part) / ITEM_LENGTH).cpu().numpy() for part in items.split(65_536)]
    return ItemVectors.of(np.concatenate(parts), statistics.counts)


def lifelike_inputs(
    encoders: Encoders, shape: tuple[int, int, int], rng: np.random.Generator
) -> Arrays:
    """Random inputs for (users, steps, candidates), with signals in their realistic ranges."""
    inputs = random_inputs(encoders.inputs, *shape, rng)
    if encoders.spec.signals:
        inputs["signals"] = random_signals(encoders, inputs["candidates"].shape, rng)
    return inputs
