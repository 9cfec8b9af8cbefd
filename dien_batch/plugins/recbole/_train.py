"""Training our network with RecBole's own data pipeline, trainer and evaluator."""

import ast
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import EvaluatorType, init_seed

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.datasets import AtomicDataset
from dien_batch.output import writing_model
from dien_batch.plugins.recbole._model import DIENBatch
from dien_batch.plugins.recbole._pre_split import PreSplitEvents
from dien_batch.runs import RunManifest
from dien_batch.training import choose_device

_log = logging.getLogger(__name__)


def train_in_recbole(
    source: AtomicDataset, output: PathLike, changes: Mapping[str, Any], overwrite: bool
) -> dict[str, float]:
    """Store the best epoch as a run, and return RecBole's metrics on its test split."""
    with writing_model(RunManifest, Location.parse(output), overwrite) as writer:
        with _recbole_errors(source):
            config = _config(source, changes)
            init_seed(config["seed"], config["reproducibility"])
            is_pre_split = config["benchmark_filename"] and not _history_field(source, config)
            dataset = PreSplitEvents(config) if is_pre_split else create_dataset(config)
            training, validation, test = data_preparation(config, dataset)
        init_seed(config["seed"], config["reproducibility"])
        model = DIENBatch(config, training.dataset).to(config["device"])

        # RecBole writes its checkpoints and TensorBoard logs into the working directory.
        work = tempfile.TemporaryDirectory(prefix="dien-batch-")
        with work, chdir(work.name), _recbole_errors(source):
            trainer = _fit(config, model, training, validation)
            writer.publish(model.as_run().to_files())
            return dict(trainer.evaluate(test, load_best_model=False) or {})


def _fit(config: Config, model: DIENBatch, training: Any, validation: Any) -> Trainer:
    """Train the model, and leave it with the weights of its best epoch."""

    def report(epoch: int, score: float) -> None:
        _log.info("Epoch %d: validation %s %.4f", epoch + 1, config["valid_metric"], score)

    trainer = Trainer(config, model)
    try:
        trainer.fit(training, validation, show_progress=config["show_progress"], callback_fn=report)
    finally:
        trainer.tensorboard.close()
    if not Path(trainer.saved_model_file).exists():
        raise DienError("RecBole kept no epoch. Raise epochs, or lower eval_step.")
    trainer.resume_checkpoint(trainer.saved_model_file)
    return trainer


def _config(source: AtomicDataset, changes: Mapping[str, Any]) -> Config:
    """RecBole's config from the user's settings. Combinations that cannot work are refused."""
    values = {"show_progress": sys.stderr.isatty(), **source.settings, **changes}
    values.pop("data_path", None)  # `source.folder` has already taken it into account
    # RecBole would unpickle whatever lies at these paths, or else in `checkpoint_dir`.
    values["dataset_save_path"] = values["dataloaders_save_path"] = os.path.join(os.devnull, "none")
    if "checkpoint_dir" in values:
        values["checkpoint_dir"] = str(Path(values["checkpoint_dir"]).resolve())
    values = {key: _safe_from_eval(value) for key, value in values.items()}
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    with mock.patch.object(sys, "argv", sys.argv[:1]):  # it would read our flags as its own
        config = Config(model=DIENBatch, dataset=source.name, config_dict=values)
    if allowed is not None and set(config["gpu_id"].split(",")) - {"", *allowed.split(",")}:
        raise DienError(
            f"gpu_id is {config['gpu_id']}, but CUDA_VISIBLE_DEVICES={allowed} does not allow "
            "that card. Take gpu_id out of --config."
        )
    if config["device"].type == "cuda" and choose_device("auto") == "cpu":
        config["device"] = torch.device("cpu")
    config["data_path"] = str(source.folder)
    if len(source.event_files) not in (1, 3):
        raise DienError("benchmark_filename must name three splits: training, validation and test.")
    if lists := _history_field(source, config):
        config["alias_of_item_id"] = list(
            dict.fromkeys([*(config["alias_of_item_id"] or ()), lists])
        )
    if "load_col" not in values and source.name != "ml-100k":
        # RecBole's own default leaves out the time, which no sequential model can do without.
        keys = "USER_ID_FIELD", "ITEM_ID_FIELD", "TIME_FIELD"
        config["load_col"] = {"inter": [*(config[key] for key in keys), *filter(None, [lists])]}
    is_labelled = "labeled" in config["eval_args"]["mode"].values()
    if is_labelled and config["eval_type"] == EvaluatorType.RANKING:
        raise DienError(
            f"The metrics {config['metrics']} rank lists, and eval_args' mode 'labeled' makes "
            "none. In --config, choose AUC and LogLoss, or a mode such as uni100 or full."
        )
    if config["valid_metric"].partition("@")[0].lower() not in map(str.lower, config["metrics"]):
        raise DienError(
            f"valid_metric is {config['valid_metric']}, which metrics lacks. Set it in --config."
        )
    return config


def _safe_from_eval(value: Any) -> Any:
    """RecBole runs every string through `eval`. Quoting it first makes that harmless.

    A literal, such as "[64, 32]" or "None", is parsed here, to the value that `eval` would give.
    """
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ast.literal_eval(value)
    return repr(value) if isinstance(value, str) else value


def _history_field(source: AtomicDataset, config: Config) -> str | None:
    """The field with each row's earlier items, if the data set is pre-split and has one."""
    name = config["ITEM_ID_FIELD"] + config["LIST_SUFFIX"]
    return name if config["benchmark_filename"] and name in source.fields_of_events() else None


@contextmanager
def _recbole_errors(source: AtomicDataset) -> Iterator[None]:
    """RecBole reports bad settings and files as plain exceptions, which name no file."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    except (DienError, OSError):
        raise
    except Exception as error:
        source.tables()  # our own reader names the file and the cause, if a file is at fault
        files = ", ".join(sorted(file.name for file in source.folder.glob(f"{source.name}.*")))
        raise DienError(
            f"RecBole stopped with {error!r}. Check its config, and {files} in {source.folder}."
        ) from error
