"""From tables to a stored run."""

from dien_batch.training._hardware import choose_device
from dien_batch.training._settings import choose_task
from dien_batch.training._train import train
from dien_batch.training._trainer import Trainer
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Group, Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._sources import Sources
