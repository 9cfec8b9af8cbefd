"""Training, from tables to a stored run."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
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
from dien_batch.tables import Clock, Scratch, Table, open_given, time_as_text
from dien_batch.training._checkpoint import Checkpoint
from dien_batch.training._hardware import choose_device, few_threads
from dien_batch.training._launch import (
    count_workers,
    is_under_torchrun,
    run_forked,
    torchrun_workers,
)
from dien_batch.training._settings import choose_settings, choose_task, with_size
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training._warm_start import copy_weights
from dien_batch.training._workers import Workers
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources
from dien_batch.training.report._findings import Findings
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
    """Train a DIEN and store it as a run. Each argument is the flag of `dien-batch train` that
    has its name. A table may also be an Arrow, pandas or Polars one, and the config a mapping.

    Args:
        on_epoch: gets a dict of each epoch's figures. An error that it raises stops the training.

    Returns:
        What a backtest of the held-out samples gives: the NDCG at 10 of lists, or the AUC of clicks
        if it is defined.
    """
    if output is None:
        raise TypeError("train() needs an output folder.")
    if not (on_epoch is None or callable(on_epoch)):
        raise TypeError("on_epoch must be a function, which takes a dict of an epoch's figures.")
    options = read_flags(TrainOptions, {**flags, "events": events})
    roles = "events", "items", "users", "samples"
    tables = [open_given(getattr(options, role), role) for role in roles]
    folder, device = Location.parse(output), choose_device(options.device)
    if options.workers and is_under_torchrun():
        raise DienError("Under torchrun, its --nproc-per-node starts the workers. Drop --workers.")
    with torchrun_workers(device) as workers, ExitStack() as stack:
        writer = None
        if workers.is_first:
            writing = writing_model(RunManifest, folder, options.overwrite, tables)
            writer = stack.enter_context(writing)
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
    """Of the `workers` that torchrun has started, only the first has a `writer`."""
    reading = read_flags(ReadOptions, flags)
    network = find_network(options.network)
    earlier = None if options.init is None else Run.load(Location.parse(options.init), network)
    config = choose_settings(options, reading.columns, earlier)
    kind = choose_task(config, has_labels=options.samples is not None)

    scratch = _choose_scratch(options.scratch, writer.folder if writer else None)
    events, items, users, samples = tables
    sources = Sources.open(config, events, items, users, samples, earlier is not None)
    config = sources.config
    clock = (earlier.encoders.spec.clock if earlier else Clock)(
        reading.time_unit, reading.time_zone
    )
    until = (
        None if options.until is None else clock.parse(str(time_as_text(options.until)), "--until")
    )
    limits = read_flags(TrainLimits, flags)
    with show_progress("Reading the tables", lambda: 0):
        sized = partial(with_size, config, options, earlier)
        data = Dataset.read(
            sources, config, clock, kind.split, earlier, until, limits, scratch, sized
        )
    # The caller's random state is theirs, and is put back afterwards.
    with torch.random.fork_rng(devices=None if device == "cuda" else []), few_threads():
        task = kind(data, data.config, device)
        trainer = _start(task, network, earlier)
        findings = _fit(task, trainer, writer, options, workers, on_epoch)
        if writer is None:
            return None
        with show_progress("Counting the log", lambda: 0):
            run = task.run(trainer)
    times = {"events": data.histories.times, "samples": data.samples.times}
    used = {x.role: SourceTable.of(x, times.get(x.role)) for x in tables if x}
    step = Step(command="train", made_from=earlier.origin if earlier else None, tables=used)
    name = None if network is DIEN else network.__name__
    provenance = Provenance(steps=(step,), network=name, validation=findings.record())
    run = replace(run, provenance=provenance, network=network)
    writer.publish(run.to_files(render_report(run, data, findings)))
    return findings.figure


def _choose_scratch(given: PathLike | None, output: Location | None) -> Scratch:
    """By default the run's own disk: the temporary folder is often small, or itself in memory."""
    if given is not None:
        if (folder := Location.parse(given)).origin:
            raise DienError(
                f"Shards cannot be mapped from {folder}. Give --scratch a local folder."
            )
        return Scratch(folder.path)
    return Scratch(output.path if output and not output.origin else tempfile.gettempdir())


def _start(task: Task, network: type[DIEN], earlier: Run | None) -> Trainer:
    data, config = task.data, task.config
    torch.manual_seed(config.training.seed)
    model = build_model(config.model, data.catalog, data.encoders, network)
    if earlier:
        copy_weights(earlier, model, data)
    task.prepare(model.to(task.device))
    return Trainer.start(model, config.training.learning_rate)


def _fit(
    task: Task,
    trainer: Trainer,
    writer: ModelWriter | None,
    options: TrainOptions,
    launched: Workers,
    on_epoch: OnEpoch | None,
) -> Findings:
    fingerprint = task.data.fingerprint()
    own = task.config.model_dump_json() + fingerprint
    if len(set(launched.map(lambda _: own, range(launched.count)))) > 1:
        raise DienError(
            "The workers have read different tables or settings. Give every machine the same "
            "command and the same files, and let nothing write to those meanwhile."
        )
    count = launched.count
    if not is_under_torchrun():
        count = count_workers(options.workers, task.device, task.sampler.batch_size, trainer.model)
    checkpoint = writer and Checkpoint.of(writer, task.config, fingerprint, trainer)
    _describe(task.data, task.device + (f" with {count} workers" if count > 1 else ""))
    if checkpoint:
        checkpoint.go_on(trainer, options.overwrite)
    trainer.copy_first(launched)

    def after_epoch() -> None:
        if not (checkpoint and task.workers.is_first):
            return
        checkpoint.save(trainer)
        if on_epoch:
            figures = trainer.epochs[-1].model_dump(exclude_none=True)
            with torch.random.fork_rng(devices=[]):  # so that it cannot change the run
                on_epoch({"epoch": figures.pop("number"), **figures})

    def work(workers: Workers) -> Findings:
        task.workers = workers
        task.start(trainer)
        with show_progress("Training", trainer.epochs_done, lambda: trainer.expected_epochs(task)):
            trainer.fit(task, after_epoch)
        with show_progress("Finishing the run", lambda: 0):
            findings = task.finish(trainer)
        findings.log()
        return findings

    return work(launched) if is_under_torchrun() else run_forked(count, work)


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
