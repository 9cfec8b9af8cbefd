"""The state of an unfinished run, in one file that is replaced whole after each epoch."""

import hashlib
import io
import logging
import pickle
from dataclasses import dataclass

import torch

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output import ModelWriter
from dien_batch.runs import RunManifest
from dien_batch.training._trainer import Trainer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """Saves a trainer's state, and restores it after a kill."""

    writer: ModelWriter
    fingerprint: str
    """Of all that decides an epoch's result. Only the same can go on from this file."""
    max_epochs: int

    @classmethod
    def of(cls, writer: ModelWriter, config: Config, data: str, trainer: Trainer) -> "Checkpoint":
        """From the data's fingerprint, and a trainer whose weights are still those of `--init`."""
        # A run may go on with more epochs or more patience.
        settings = config.model_dump_json(exclude={"training": {"epochs", "patience"}})
        digest = hashlib.sha256((settings + data).encode())
        for tensor in trainer.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return cls(writer, digest.hexdigest(), config.training.epochs)

    @property
    def file(self) -> Location:
        return self.writer.folder / RunManifest.CHECKPOINT

    def save(self, trainer: Trainer) -> None:
        with self.writer.checkpoint() as stream:
            try:
                torch.save({"fingerprint": self.fingerprint, **trainer.state_dict()}, stream)
            except RuntimeError as error:  # torch hides a failed write behind an error of its own
                raise error.__context__ or error from None

    def go_on(self, trainer: Trainer, overwrite: bool) -> None:
        """Restore the file's state, if there is one. `overwrite` discards one that does not fit."""
        if not self.file.exists():
            return
        try:
            state = torch.load(io.BytesIO(self.file.read_bytes()), "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
            problem = f"{self.file} is damaged"
        else:
            if state.get("fingerprint") != self.fingerprint:
                problem = f"The tables, settings or --init have changed since {self.file} was saved"
            elif len(state["epochs"]) > self.max_epochs:
                problem = f"{self.file} is already past epoch {self.max_epochs}"
            else:
                trainer.load_state_dict(state)
                _log.info("Going on after epoch %d.", len(trainer.epochs))
                return
        if not overwrite:
            raise DienError(f"{problem}. Add --overwrite to start again.")
        _log.info(f"{problem}, so training starts again.")
        self.file.delete()
