"""RecBole's own DIEN and our plugin, DIENBatch, under RecBole's split, trainer and evaluator."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import init_seed

import dien_batch.plugins.recbole  # noqa: F401  (it registers DIENBatch, and adapts RecBole to NumPy 2)
from benchmarks.measuring import print_progress, seconds_of, work_folder

# These are the sizes of the paper's attention. RecBole uses one setting for attention and the head,
# and its default of three layers of 256 is far slower.
_SETTINGS = {"gpu_id": "", "mlp_hidden_size": [80, 40]}
_RANKED_USERS = 20
_FIRST_USERS = {"val_interval": {"user_id": [str(user) for user in range(1, 51)]}}


@contextmanager
def recbole_trainer(model: str, dataset: str, **settings: Any) -> Iterator[tuple[Any, list[Any]]]:
    """A trainer, and its loaders for training, validation and test."""
    # RecBole reads the command line, and writes logs into the current folder.
    with (
        work_folder() as work,
        chdir(work),
        patch.object(sys, "argv", [""]),
        warnings.catch_warnings(action="ignore"),
    ):
        config = Config(model, dataset, config_dict=_SETTINGS | settings)
        torch.autograd.set_detect_anomaly(False)  # importing RecBole's models turns it on
        init_seed(config["seed"], True)
        loaders = data_preparation(config, create_dataset(config))
        trainer = Trainer(config, config.model_class(config, loaders[0].dataset))
        yield trainer, loaders
        trainer.tensorboard.close()


def train_and_judge(model: str, epochs: int, quick: bool) -> tuple[float, float, float]:
    """The best epoch's test AUC, an epoch's seconds, and the users ranked in a second."""
    with recbole_trainer(model, "ml-100k", **_FIRST_USERS if quick else {}) as (trainer, loaders):
        training, validation, test = loaders
        seconds, best_auc = [], 0.0
        for epoch in range(epochs):
            seconds.append(seconds_of(trainer._train_epoch, training, epoch))
            init_seed(epoch, True)  # so that both models meet the same negatives
            auc = trainer.evaluate(validation, load_best_model=False)["auc"]
            print_progress(f"{model}, epoch {epoch + 1}: validation AUC {auc}")
            if auc > best_auc:
                best_auc, best_weights = auc, copy.deepcopy(trainer.model.state_dict())
        trainer.model.load_state_dict(best_weights)
        init_seed(epochs, True)
        auc = trainer.evaluate(test, load_best_model=False)["auc"]

        # This is the trainer's own step of a full ranking. It uses `predict` where it must.
        trainer.tot_item_num = test.dataset.item_num
        trainer.item_tensor = test.dataset.get_item_feature()
        users = [(test.dataset[user : user + 1], None, None, None) for user in range(_RANKED_USERS)]
        with torch.no_grad():
            ranking = median(seconds_of(trainer._full_sort_batch_eval, user) for user in users)
    return auc, median(seconds), 1 / ranking


def write_checkpoint(dataset: Path) -> Path:
    """Save an untrained DIEN of RecBole's beside the atomic files in the folder `dataset`."""
    settings = {"data_path": str(dataset.parent), "checkpoint_dir": str(dataset), "load_col": None}
    with recbole_trainer("DIEN", dataset.name, **settings) as (trainer, _):
        trainer._save_checkpoint(epoch=0, verbose=False)
    return Path(trainer.saved_model_file)
