"""Training, from tables to a stored run."""

import logging
import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import torch

from dien_batch._config import CLICK_DEFAULT, Config, preset_named, read_toml
from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.evaluation import METHODS
from dien_batch.model import DIEN
from dien_batch.runs import CHECKPOINT, Run, RunManifest, build_model
from dien_batch.scoring import Device
from dien_batch.tables import Clock, TableLike, TimeUnit, time_as_text
from dien_batch.training._checkpoint import Checkpoint
from dien_batch.training._hardware import choose_device, few_threads
from dien_batch.training._objectives import Clicks, NextItem, Objective
from dien_batch.training._trainer import Trainer
from dien_batch.training._warm_start import copy_weights
from dien_batch.training.data._batches import Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources
from dien_batch.training.next_item._held_out import HeldOut, K
from dien_batch.training.report._page import Comparison, render_report

_log = logging.getLogger(__name__)


def train(
    events: PathLike | TableLike,
    output: PathLike,
    *,
    items: PathLike | TableLike | None = None,
    users: PathLike | TableLike | None = None,
    samples: PathLike | TableLike | None = None,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    until: str | date | float | None = None,
    time_unit: TimeUnit | None = None,
    time_zone: str | None = None,
    init: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
) -> float | None:
    """Train a DIEN and store it as a run. Each argument is the flag of `dien-batch train` that
    has its name. A table may also be an Arrow, pandas or Polars one, and the config a mapping.

    Returns:
        The validation AUC of the epoch that was kept, if it is defined.
    """
    where = choose_device(device)
    earlier = None if init is None else Run.load(Location.parse(init))
    has_labels = samples is not None
    if earlier and not preset:
        settings = earlier.config
        if has_labels and settings.model.next_item:  # labels need the other default network
            sizes = {"embedding_size", "max_history"}
            kept = settings.model_dump(include={"columns": True, "features": True, "model": sizes})
            settings = CLICK_DEFAULT.updated(kept, "the run given as --init")
    else:
        settings = preset_named(preset or "default", has_labels)
    if isinstance(config, str | os.PathLike):
        settings = settings.updated(read_toml(Path(config)), str(config))
    elif config is not None:
        settings = settings.updated(config, "the config")
    flags = {key: value for key, value in [("epochs", epochs), ("seed", seed)] if value is not None}
    settings = settings.updated({"columns": columns or {}, "training": flags}, "the options")
    if has_labels and settings.model.next_item:
        raise DienError('auxiliary = "next_item" learns from events alone. Drop it, or --samples.')
    if has_labels and settings.training.target_weights:
        raise DienError("target_weights would spoil click probabilities. Drop it, or --samples.")

    folder = Location.parse(output)
    if (folder / CHECKPOINT).is_file():
        resume = resume or not overwrite  # a checkpoint of other tables or settings is refused
    else:
        RunManifest.check_destination(folder, overwrite)
    sources = Sources.open(settings, events, items, users, samples)
    clock = Clock(time_unit, time_zone)
    cutoff = None if until is None else clock.parse(str(time_as_text(until)), "--until")
    with show_progress("Reading the tables", lambda: 0):
        data = Dataset.read(sources, settings, clock, earlier, cutoff)
        held_out = None if has_labels else HeldOut(data, data.statistics(with_held_out=False))
    # The caller's random state is theirs, and is put back afterwards.
    with torch.random.fork_rng(), few_threads():
        run = _fit(data, held_out, settings, earlier, folder, resume, where)
    return run.epochs[run.kept_epoch - 1].validation_auc


def _fit(
    data: Dataset,
    held_out: HeldOut | None,
    config: Config,
    earlier: Run | None,
    folder: Location,
    resume: bool,
    device: str,
) -> Run:
    sampler = Sampler(data, config.training.batch_size, device)
    torch.manual_seed(config.training.seed)
    statistics = held_out.statistics if held_out else None
    model = build_model(config.model, data.catalog, data.encoders, statistics)
    if earlier:
        copy_weights(earlier, model, data)
    trainer = Trainer.start(model.to(device), config.training.learning_rate)

    # A resumed run may be given more epochs or more patience.
    fixed = config.model_dump_json(exclude={"training": {"epochs", "patience"}})
    checkpoint = Checkpoint(folder / CHECKPOINT, checksum((fixed + data.fingerprint()).encode()))
    folder.make_folder()
    _describe(data, device)
    if resume and checkpoint.file.exists():
        checkpoint.restore(trainer)
        _log.info("Going on after epoch %d.", len(trainer.epochs))
    elif resume:
        _log.info("There is no finished epoch in %s, so training starts anew.", folder)
    objective: Objective = Clicks(sampler, config.training)
    if held_out and config.model.next_item:
        objective = NextItem(sampler, config.training, held_out)

    def share_done() -> float:
        return (len(trainer.epochs) + trainer.share_of_epoch) / (config.training.epochs + 1)

    # Choosing the blend and writing the run count as one more epoch.
    with show_progress("Training", share_done, bound="at most"):
        trainer.fit(objective, config.training, lambda: checkpoint.save(trainer))
        comparison = _compare_with_baselines(model.eval(), held_out) if held_out else None
        run = Run(
            config,
            data.catalog,
            data.encoders,
            model.cpu(),
            trainer.epochs,
            trainer.best_epoch,
            latest_event=data.latest_event,
        ).with_statistics(data.statistics(with_held_out=True))
        run.save(folder, render_report(run, data, comparison))
    checkpoint.file.delete()
    return run


def _compare_with_baselines(model: DIEN, held_out: HeldOut) -> Comparison:
    """A next-item model gets its blend here, as the last step of its training."""
    if model.blend is None:
        result = held_out.judge_network(model)
    else:
        blend, result = held_out.choose_blend(model)
        model.blend.load_state_dict(blend.state_dict())
    comparison = Comparison(
        {"model": result, **held_out.baselines()}, len(held_out), held_out.exclude_seen
    )
    _log.info(f"Over the whole catalog, for {len(held_out):,} held-out events:")
    for name, method in comparison.methods.items():
        _log.info(
            f"  {METHODS[name]:<15}hit rate at {K} {method.hit_rate:.4f}, NDCG {method.ndcg:.4f}"
        )
    _log.log(logging.WARNING if comparison.better_baselines else logging.INFO, comparison.verdict)
    return comparison


def _describe(data: Dataset, device: str) -> None:
    _log.info(
        f"Training on {device}: {len(data.training):,} samples and {len(data.validation):,} held "
        f"out, {len(data.samples.user_ids.ids):,} users, {len(data.catalog.items.ids):,} items."
    )
    groups = {
        "Item": data.catalog.fields[1:],
        "User": data.encoders.profile,
        "Context": data.encoders.context,
        "Event": data.encoders.event,
    }
    for group, fields in groups.items():
        if fields:
            _log.info("%s features: %s.", group, ", ".join(field.describe() for field in fields))
