"""The state of an unfinished run, in one file that is replaced after each epoch."""

import hashlib
import io
import logging
import pickle

import torch

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.model import DIEN
from dien_batch.output import ModelWriter
from dien_batch.runs import RunManifest
from dien_batch.training._trainer import Trainer

_log = logging.getLogger(__name__)


class Checkpoint:
    """Saves a trainer's state, and restores it for a run with the same inputs and settings."""

    def __init__(self, writer: ModelWriter, config: Config, data: str, untrained: DIEN) -> None:
        """`data` is the data set's fingerprint. `untrained` holds the weights of any `--init`."""
        self._writer, self._epochs = writer, config.training.epochs
        # A run may be resumed with more epochs or more patience.
        settings = config.model_dump_json(exclude={"training": {"epochs", "patience"}})
        digest = hashlib.sha256((settings + data).encode())
        for tensor in untrained.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        self._fingerprint = digest.hexdigest()

    def save(self, trainer: Trainer) -> None:
        with self._writer.checkpoint() as stream:
            try:
                torch.save({"fingerprint": self._fingerprint, **trainer.state_dict()}, stream)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own
                raise error.__context__ or error from None

    def resume(self, trainer: Trainer, overwrite: bool) -> None:
        """Restore the saved state, if there is one. `overwrite` discards one that does not fit."""
        if not (file := self._writer.folder / RunManifest.CHECKPOINT).exists():
            return
        try:
            state = torch.load(io.BytesIO(file.read_bytes()), "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
            problem = f"{file} is damaged"
        else:
            if state.get("fingerprint") != self._fingerprint:
                problem = f"The tables, settings or --init have changed since {file} was saved"
            elif len(state["epochs"]) > self._epochs:
                problem = f"{file} is already past epoch {self._epochs}"
            else:
                trainer.load_state_dict(state)
                _log.info("Going on after epoch %d.", len(trainer.epochs))
                return
        if not overwrite:
            raise DienError(f"{problem}. Add --overwrite to start again.")
        _log.info(f"{problem}, so training starts again.")
        file.delete()
