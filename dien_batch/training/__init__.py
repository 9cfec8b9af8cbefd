"""Training: from the user's tables to a stored run.

`train` in `_train.py` does it in four steps:

1. `_settings.py` combines the preset, the config file and the flags, and picks the `Task`.
2. `data/` reads the tables into a `Dataset`. Its docstring follows an event from Parquet to there.
3. The task, in `next_item/` or `clicks/`, cuts the data set into batches and defines their loss.
4. `Trainer.fit` runs the epochs, in one process or in several (`_launch.py`, `_workers.py`).
"""

from dien_batch.training._hardware import choose_device
from dien_batch.training._launch import is_first_process
from dien_batch.training._settings import choose_task
from dien_batch.training._train import train
from dien_batch.training._trainer import Trainer
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Group, Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources
