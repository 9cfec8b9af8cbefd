"""From a preset, a config file and flags to the settings of a run, and to its task."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dien_batch._config import CLICK_DEFAULT, PRESETS, Config, read_toml, settings_of_size
from dien_batch._errors import DienError
from dien_batch.options import TrainOptions
from dien_batch.runs import Run
from dien_batch.tables import ShardedHistories
from dien_batch.training._task import Task
from dien_batch.training.clicks._tasks import EventClicks, LabelledClicks
from dien_batch.training.next_item._task import NextItem

_EVENTS, _EVENTS_PER_ITEM = 250_000, 70  # a network of size 1 gains nothing from more
_FLAGS = {"epochs", "seed", "scored_every", "negative_rate", "ignore_time"}


def choose_settings(
    options: TrainOptions, columns: Mapping[str, str], earlier: Run | None
) -> Config:
    """The flags override the config, which overrides the preset or the run given as `--init`."""
    if options.events is None and options.samples is None:
        raise DienError("Give --events to learn lists, or --samples to learn click probabilities.")
    config = _starting_point(options, earlier)
    rate = config.training.negative_rate  # it describes the earlier run's table, not this one
    if rate < 1 and options.samples is not None and options.negative_rate is None:
        raise DienError(
            f"The run given as --init had samples with a negative rate of {rate:g}. Give that of "
            "these samples as --negative-rate, which is 1 if they have all their negatives."
        )
    config = config.updated(*_stated(options))
    flags = options.model_dump(include=_FLAGS, exclude_defaults=True)
    config = config.updated({"columns": columns, "training": flags}, "the options")
    if labels := config.training.labels:
        config = config.updated({"columns": {"label": labels[0]}}, "the config")
    if earlier and options.samples is not None and config.features.context is None:
        context = [field.spec.name for field in earlier.encoders.context]
        config = config.updated({"features": {"context": context}}, "the run given as --init")
    if options.events is None and config.training.ignore_time:
        raise DienError("With --ignore-time each sample would see its own label. Give --events.")
    return config


def with_size(
    config: Config, options: TrainOptions, earlier: Run | None, histories: ShardedHistories
) -> Config:
    """Scale a next-item network to the size of the log. Sizes in the user's config stay."""
    if config.model.task != "next_item" or (earlier and not options.preset):
        if options.size is not None:
            raise DienError(
                "--size is for the default model of lists, without --init. Drop it, and give any "
                "sizes under [model] in the config."
            )
        return config
    size = options.size or size_for(len(histories.events), histories.items.size)
    stated, _ = _stated(options)
    sizes = {
        section: {key: x for key, x in values.items() if key not in stated.get(section, ())}
        for section, values in settings_of_size(size).items()
    }
    return config.updated(sizes, "--size")


def size_for(events: int, items: int) -> float:
    """From 1 to 2, in quarters. A larger network needs more events, both in total and per item."""
    surplus = min(events / _EVENTS, events / items / _EVENTS_PER_ITEM)
    return min(max(round(4 * math.sqrt(surplus)) / 4, 1), 2)


def choose_task(config: Config, has_labels: bool) -> type[Task]:
    training, is_next_item = config.training, config.model.task == "next_item"
    if has_labels:
        if is_next_item:
            raise DienError(
                'auxiliary = "next_item" learns from events alone. Drop it, or --samples.'
            )
        if training.target_weights:
            raise DienError(
                "target_weights would spoil click probabilities. Drop it, or --samples."
            )
        return LabelledClicks
    needs_samples = {
        "--negative-rate": training.negative_rate < 1,
        "--ignore-time": training.ignore_time,
        "labels": training.labels,
        "signals = true": config.model.signals and not is_next_item,
    }
    if training.period and not is_next_item:
        raise DienError(
            "This preset learns from each event's exact history. Drop --scored-every, or --preset."
        )
    for name in filter(needs_samples.get, needs_samples):
        raise DienError(f"{name} is for impressions. Give them as --samples, or drop it.")
    return NextItem if is_next_item else EventClicks


def _stated(options: TrainOptions) -> tuple[Mapping[str, Any], str]:
    """The user's config, and what a message calls it."""
    if isinstance(options.config, str | os.PathLike):
        return read_toml(Path(options.config)), str(options.config)
    return {} if options.config is None else options.config, "the config"


def _starting_point(options: TrainOptions, earlier: Run | None) -> Config:
    """The preset, or the settings of the earlier run if they suit the tables given now."""
    has_labels, preset = options.samples is not None, options.preset or "default"
    default = CLICK_DEFAULT if has_labels and preset == "default" else PRESETS[preset]
    if earlier is None or options.preset:
        return default
    needs_labels, takes_labels = earlier.config.model.signals, earlier.encoders.spec.task == "click"
    if takes_labels if has_labels else not needs_labels:
        return earlier.config
    # The task changes, so keep only the settings that the shared embeddings depend on.
    sizes = {"embedding_size", "max_history"}
    shared: dict[str, Any] = {"columns": True, "features": True, "model": sizes}
    return default.updated(earlier.config.model_dump(include=shared), "the run given as --init")
