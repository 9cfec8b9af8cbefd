"""The state of an unfinished run, in one file that is replaced whole after each epoch."""

import io
import pickle
from dataclasses import dataclass

import torch

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.training._trainer import Trainer


@dataclass(frozen=True)
class Checkpoint:
    """Saves a trainer's state, and restores it after a kill."""

    file: Location
    fingerprint: str
    """Of the data and the settings. Only the same ones can go on from this file."""

    def save(self, trainer: Trainer) -> None:
        with self.file.create() as stream:
            torch.save({"fingerprint": self.fingerprint, **trainer.state_dict()}, stream)

    def restore(self, trainer: Trainer) -> None:
        again = "Use --overwrite, without --resume, to start again."
        try:
            state = torch.load(io.BytesIO(self.file.read_bytes()), "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise DienError(f"{self.file} is damaged. {again}") from error
        if state["fingerprint"] != self.fingerprint:
            raise DienError(
                f"The tables or settings have changed since {self.file} was written. {again}"
            )
        trainer.load_state_dict(state)
