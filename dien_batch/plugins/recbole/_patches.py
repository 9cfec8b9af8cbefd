"""Our patches to RecBole 1.2, which are applied when the plugin is imported."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import recbole.data.dataset
from recbole.config import Config
from recbole.trainer import Trainer, hyper_tuning


def register_model(model: type) -> None:
    """Let RecBole find the model by its name, with the data set and defaults of its own DIEN."""
    # RecBole searches this package first. The search then never imports its sequential models,
    # which would turn on anomaly detection and make training several times as slow.
    path = f"recbole.model.general_recommender.{model.__name__.lower()}"
    sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
    setattr(sys.modules[path], model.__name__, model)
    setattr(recbole.data.dataset, f"{model.__name__}Dataset", recbole.data.dataset.DIENDataset)
    original = Config._load_internal_config_dict

    def load_defaults(config: Config, name: str, model_class: type, dataset: str) -> None:
        is_ours = issubclass(model_class, model)
        original(config, "DIEN" if is_ours else name, model_class, dataset)
        if is_ours and "CUDA_VISIBLE_DEVICES" in os.environ:
            # RecBole sets that variable to gpu_id, whose default of 0 may be somebody else's card.
            config.internal_config_dict["gpu_id"] = os.environ["CUDA_VISIBLE_DEVICES"]

    Config._load_internal_config_dict = load_defaults


def patch_recbole() -> None:
    """Let it run beside NumPy 2, and with current versions of PyTorch and Hyperopt."""
    # RecBole restores old aliases itself, but from names that NumPy 2 has also removed.
    Config.compatibility_settings = lambda _: None
    vars(np).update(float=np.float64, str=np.str_)

    quick_start = _import_without_ray("recbole.quick_start")
    quick_start.load_data_and_model = _loading_pickles()(quick_start.load_data_and_model)
    quick_start.quick_start.load_data_and_model = quick_start.load_data_and_model
    Trainer.evaluate = _loading_pickles()(Trainer.evaluate)
    Trainer.resume_checkpoint = _loading_pickles()(Trainer.resume_checkpoint)

    # RecBole gives Hyperopt a RandomState, where it now takes a Generator.
    random = SimpleNamespace(RandomState=np.random.default_rng)
    with_generator = mock.patch.object(hyper_tuning, "np", SimpleNamespace(random=random))
    hyper_tuning.exhaustive_search = with_generator(hyper_tuning.exhaustive_search)


def _import_without_ray(name: str) -> Any:
    """RecBole's Ray cannot be imported beside NumPy 2, and serves only to report to Ray Tune."""
    stand_in: Any = SimpleNamespace(tune=SimpleNamespace(report=lambda **_: None))
    sys.modules.setdefault("ray", stand_in)
    try:
        return import_module(name)
    finally:
        if sys.modules["ray"] is stand_in:
            del sys.modules["ray"]


@contextmanager
def _loading_pickles() -> Iterator[None]:
    """RecBole's checkpoints hold objects, which `torch.load` now refuses unless told."""
    with (
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE")
        yield
