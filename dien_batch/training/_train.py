"""Training from tables to a stored run."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from dien_batch._config import Config, load_config
from dien_batch._storage import Location, PathLike
from dien_batch.tables._catalog import Catalog, ItemTable
from dien_batch.tables._events import EventColumns
from dien_batch.tables._histories import Histories
from dien_batch.tables._parquet import ParquetTable
from dien_batch.tables._times import Clock
from dien_batch.tables._vocabulary import Vocabulary
from dien_batch.training._loop import fit
from dien_batch.training._run import Run, RunManifest, build_model
from dien_batch.training._sampling import Sampler, split_by_time

_log = logging.getLogger(__name__)


def train(
    events: PathLike,
    output: PathLike,
    *,
    items: PathLike | None = None,
    preset: str = "default",
    config: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> float:
    """Train a DIEN on Parquet tables and store it as a run, as `dien-batch train` does.

    Returns:
        The validation AUC of the epoch that was kept.
    """
    flags = {
        name: value for name, value in [("epochs", epochs), ("seed", seed)] if value is not None
    }
    settings = load_config(preset, None if config is None else Path(config))
    settings = settings.updated({"columns": columns or {}, "training": flags}, "the options")
    folder = Location.parse(output)
    RunManifest.check_destination(folder, overwrite)

    source = ParquetTable.open(events, "events")
    layout = EventColumns.find(source.schema, settings.columns, source.role)
    item_table = None
    if items is not None:
        item_source = ParquetTable.open(items, "items")
        item_table = ItemTable.read(item_source, settings.columns.item_id, settings.features.item)

    run = _fit_run(_read_histories(source, layout), item_table, settings)
    run.save(folder)
    return max(epoch.validation_auc for epoch in run.epochs)


def _read_histories(source: ParquetTable, layout: EventColumns) -> Histories:
    table = source.select(layout.names).read()
    ticks = (
        Clock().ticks({f"column {layout.time!r}": table[layout.time]})[0] if layout.time else None
    )
    histories = Histories.from_events(layout.read(table, ticks))
    if histories.skipped:
        _log.warning(
            "Skipped %s events without a usable user, item or time.", f"{histories.skipped:,}"
        )
    return histories


def _fit_run(histories: Histories, item_table: ItemTable | None, config: Config) -> Run:
    seed = config.training.seed
    rng = np.random.default_rng(seed)
    training, validation = split_by_time(histories, config.training.validation_share, rng)
    trained = Vocabulary(histories.items.decode(np.unique(histories.events[training])))
    catalog = Catalog.build(trained, item_table)

    events = histories.items.translation_to(catalog.items)[histories.events]
    earlier = np.arange(len(events)) - histories.starts[histories.owners]
    sampler = Sampler(events, np.minimum(earlier, config.model.max_history), training)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    _log.info(
        f"Training on {device}: {len(training):,} events, {len(validation):,} held out, "
        f"{len(histories.users.ids):,} users, {len(catalog.items.ids):,} items, "
        f"item features: {', '.join(catalog.features) or 'none'}."
    )
    # The caller's random state is theirs, and is put back afterwards.
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = build_model(catalog, config).to(device)
        epochs = fit(model, sampler, training, validation, config.training)
    return Run(config, catalog, model.cpu().eval(), epochs)
