"""The plugin beside RecBole's own DIEN: ml-100k, RecBole's defaults, split and evaluator.

python benchmarks/recbole_plugin.py
"""

import sys
import tempfile
import warnings
from contextlib import chdir
from statistics import median
from typing import Any

import click
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import init_seed

from dien_batch.plugins.recbole import DIEN

from loads import time_of

_MODELS = {"RecBole's DIEN": "DIEN", "the plugin": DIEN}


@click.command(help=__doc__)
@click.option("--epochs", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--ranked-users", type=click.IntRange(min=1), default=20, show_default=True)
@click.option(
    "--config",
    "files",
    multiple=True,
    type=click.Path(exists=True, resolve_path=True),
    help="More of RecBole's settings, for both.",
)
def main(epochs: int, ranked_users: int, files: tuple[str, ...]) -> None:
    del sys.argv[1:]  # RecBole would read them
    warnings.simplefilter("ignore", FutureWarning)
    with tempfile.TemporaryDirectory() as work, chdir(work):
        results = {
            name: _measure(model, epochs, ranked_users, files) for name, model in _MODELS.items()
        }
    click.echo(f"| model | test AUC | an epoch, s | full ranking, users/s |\n|{' --- |' * 4}")
    for name, (auc, epoch, ranking) in results.items():
        click.echo(f"| {name} | {auc:.4f} | {epoch:.0f} | {ranking:.2f} |")
    theirs, ours = results.values()
    click.echo(f"| times faster | | {theirs[1] / ours[1]:.1f} | {ours[2] / theirs[2]:.1f} |")


def _measure(
    model: Any, epochs: int, ranked_users: int, files: tuple[str, ...]
) -> tuple[float, float, float]:
    """The test AUC of the best epoch on validation, an epoch's time, and users a second."""
    config = Config(model, "ml-100k", list(files), {"gpu_id": ""})
    torch.autograd.set_detect_anomaly(False)
    init_seed(config["seed"], True)
    training, validation, test = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, config.model_class(config, training.dataset))

    seconds, best = [], 0.0
    for epoch in range(epochs):
        seconds.append(time_of(trainer._train_epoch, training, epoch))
        init_seed(epoch, True)  # both models meet the same negatives
        auc = trainer.evaluate(validation, load_best_model=False)["auc"]
        click.echo(f"epoch {epoch + 1}: {seconds[-1]:.0f} s, validation AUC {auc}", err=True)
        if auc > best:
            best, kept = (
                auc,
                {name: each.clone() for name, each in trainer.model.state_dict().items()},
            )
    trainer.model.load_state_dict(kept)
    init_seed(epochs, True)
    auc = trainer.evaluate(test, load_best_model=False)["auc"]

    # The trainer's own step of a full ranking, which falls back to `predict` where it must.
    trainer.tot_item_num, trainer.item_tensor = (
        test.dataset.item_num,
        test.dataset.get_item_feature(),
    )
    users = [(test.dataset[user : user + 1], None, None, None) for user in range(ranked_users)]
    with torch.no_grad():
        ranking = median(time_of(trainer._full_sort_batch_eval, user) for user in users)
    trainer.tensorboard.close()
    return auc, median(seconds), 1 / ranking


if __name__ == "__main__":
    main()
