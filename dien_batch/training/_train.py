"""`train`: read the tables, fit a model, and store it as a run."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch._terminal import show_progress
from dien_batch.manifests import Provenance, SourceTable, Step
from dien_batch.model import DIEN
from dien_batch.options import ReadOptions, TrainLimits, TrainOptions, read_flags, with_keywords
from dien_batch.output import ModelWriter, writing_model
from dien_batch.runs import Run, RunManifest, build_model, find_network
from dien_batch.tables import Clock, Scratch, Table, open_optional, time_as_text
from dien_batch.training import _launch
from dien_batch.training._checkpoint import Checkpoint
from dien_batch.training._hardware import choose_device, few_threads
from dien_batch.training._settings import choose_settings, choose_task, with_size
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training._validation import Findings
from dien_batch.training._warm_start import copy_weights
from dien_batch.training._workers import Workers
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources
from dien_batch.training.report._page import render_report

OnEpoch = Callable[[dict[str, float]], object]
_log = logging.getLogger(__name__)


@with_keywords(TrainOptions, ReadOptions, TrainLimits)
def train(
    events: Any = None,
    output: PathLike | None = None,
    *,
    on_epoch: OnEpoch | None = None,
    **flags: Any,
) -> float | None:
    """Train a DIEN and store it as a run.

    Each argument is the flag of `dien-batch train` with the same name. A table may also be an
    Arrow, pandas or Polars table, and the config may be a mapping.

    Args:
        on_epoch: gets a dict of each epoch's figures. An error that it raises stops the training.

    Returns:
        The model's result on the held-out samples: the NDCG at 10 of its lists, or the AUC of its
        click probabilities, which is None if it is undefined.
    """
    if output is None:
        raise TypeError("train() needs an output folder.")
    if not (on_epoch is None or callable(on_epoch)):
        raise TypeError("on_epoch must be a function, which takes a dict of an epoch's figures.")
    options = read_flags(TrainOptions, {**flags, "events": events})
    tables = [
        open_optional(getattr(options, x), x) for x in ("events", "items", "users", "samples")
    ]
    folder, device = Location.parse(output), choose_device(options.device)
    if options.workers and _launch.is_under_torchrun():
        raise DienError("Under torchrun, its --nproc-per-node starts the workers. Drop --workers.")
    with _launch.torchrun_workers(device) as workers:
        writing = partial(writing_model, RunManifest, folder, options.overwrite, tables)
        with writing() if workers.is_first else nullcontext() as writer:
            figure = _train(tables, writer, options, flags, device, workers, on_epoch)
            return workers.from_first(lambda: figure)


def _train(
    tables: list[Table | None],
    writer: ModelWriter | None,
    options: TrainOptions,
    flags: dict[str, Any],
    device: str,
    workers: Workers,
    on_epoch: OnEpoch | None,
) -> float | None:
    """Under torchrun each of the `workers` runs this, and only the first has a `writer`."""
    reading, limits = read_flags(ReadOptions, flags), read_flags(TrainLimits, flags)
    network = find_network(options.network)
    earlier = None if options.init is None else Run.load(Location.parse(options.init), network)
    config = choose_settings(options, reading.columns, earlier)
    task_type = choose_task(config, has_labels=options.samples is not None)

    scratch = _choose_scratch(options.scratch, writer.folder if writer else None)
    events, items, users, samples = tables
    sources = Sources.open(config, events, items, users, samples, earlier is not None)
    make_clock = earlier.encoders.spec.clock if earlier else Clock
    clock, until = make_clock(reading.time_unit, reading.time_zone), None
    if options.until is not None:
        until = clock.parse(str(time_as_text(options.until)), "--until")
    with show_progress("Reading the tables", lambda: 0):
        sized = partial(with_size, sources.config, options, earlier)
        data = Dataset.read(
            sources, sources.config, clock, task_type.split, earlier, until, limits, scratch, sized
        )

    # `fork_rng` puts the caller's random state back afterwards.
    with torch.random.fork_rng(devices=None if device == "cuda" else []), few_threads():
        task = task_type(data, data.config, device)
        torch.manual_seed(data.config.training.seed)
        model = build_model(data.config.model, data.catalog, data.encoders, network)
        if earlier:
            copy_weights(earlier, model, data)
        task.prepare(model.to(device))
        trainer = Trainer.start(model, data.config.training.learning_rate)
        findings = _fit(task, trainer, writer, options, workers, on_epoch)
        if writer is None:
            return None
        with show_progress("Counting the log", lambda: 0):
            statistics, trained_on = task.statistics(), data.trained_on

    times = {"events": data.histories.times, "samples": data.samples.times}
    used = {x.role: SourceTable.of(x, times.get(x.role)) for x in tables if x}
    step = Step(command="train", made_from=earlier.origin if earlier else None, tables=used)
    name = None if network is DIEN else network.__name__
    run = Run(
        data.config,
        data.catalog,
        task.encoders,
        model.cpu().eval(),
        trainer.epochs,
        trainer.best_epoch,
        statistics,
        data.latest_event,
        trained_on,
        Provenance(steps=(step,), network=name, validation=findings.record()),
        network=network,
    )
    writer.publish(run.to_files(render_report(run, data, findings)))
    return findings.figure


def _choose_scratch(given: PathLike | None, output: Location | None) -> Scratch:
    """The default is the run's own disk, since the temporary folder is often small or in memory."""
    if given is None:
        return Scratch(output.path if output and not output.origin else tempfile.gettempdir())
    if (folder := Location.parse(given)).origin:
        raise DienError(f"Shards cannot be mapped from {folder}. Give --scratch a local folder.")
    return Scratch(folder.path)


def _fit(
    task: Task,
    trainer: Trainer,
    writer: ModelWriter | None,
    options: TrainOptions,
    launched: Workers,
    on_epoch: OnEpoch | None,
) -> Findings:
    """Resume from any checkpoint, and train in the `launched` workers or else in forked ones."""
    inputs = task.data.fingerprint()
    if len(set(launched.gather(task.config.model_dump_json() + inputs))) > 1:
        raise DienError(
            "The workers have read different tables or settings. Give every machine the same "
            "command and the same files, and let nothing write to those meanwhile."
        )
    count = launched.count
    if not _launch.is_under_torchrun():
        count = _launch.count_workers(
            options.workers, task.device, task.sampler.batch_size, trainer.model, task.parallel_fits
        )
    _describe(task.data, task.device + (f" with {count} workers" if count > 1 else ""))
    if checkpoint := writer and Checkpoint(writer, task.config, inputs, trainer.model):
        checkpoint.resume(trainer, options.overwrite)
    trainer.copy_first(launched)

    def after_epoch() -> None:
        if not (checkpoint and task.workers.is_first):
            return
        checkpoint.save(trainer)
        if on_epoch:
            figures = trainer.epochs[-1].model_dump(exclude_none=True)
            with torch.random.fork_rng(devices=[]):  # so that the callback cannot change the run
                on_epoch({"epoch": figures.pop("number"), **figures})

    def work(workers: Workers) -> Findings:
        task.workers = workers
        return trainer.fit(task, after_epoch)

    return work(launched) if _launch.is_under_torchrun() else _launch.run_forked(count, work)


def _describe(data: Dataset, device: str) -> None:
    _log.info(
        f"Training on {device}: {len(data.training):,} samples and {len(data.validation):,} held "
        f"out, {len(data.samples.user_ids.ids):,} users, {len(data.catalog.items.ids):,} items."
    )
    if (model := data.config.model).task == "next_item":
        _log.info(
            f"The network is {model.embedding_size} wide, and reads {model.max_history} events. "
            "For another, give --size."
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
