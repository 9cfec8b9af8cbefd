"""What RecBole 1.2 needs in order to run beside NumPy 2 and a current PyTorch."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from recbole.config import Config
from recbole.trainer import Trainer


def patch_recbole() -> None:
    # RecBole restores old aliases itself, but from names that NumPy 2 has also removed.
    Config.compatibility_settings = lambda _: None
    vars(np).update(float=np.float64, str=np.str_)
    Trainer.evaluate = _loading_pickles(Trainer.evaluate)
    Trainer.resume_checkpoint = _loading_pickles(Trainer.resume_checkpoint)


def _loading_pickles(method: Callable[..., Any]) -> Callable[..., Any]:
    """A trainer's checkpoints hold objects, which `torch.load` now refuses unless told."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        trust = mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
        with trust, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE")
            return method(*args, **kwargs)

    return wrapper
