"""RecBole finds a model, its defaults and its data set by name. Ours gets a name of its own."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import recbole.data.dataset
from recbole.config import Config

from dien_batch.plugins.recbole._model import DIEN

_NAME = "DIENBatch"
_load_defaults = Config._load_internal_config_dict


def register_name() -> None:
    # Even when it is given a class, RecBole looks it up again by name, and would find its own DIEN.
    DIEN.__name__ = _NAME
    # RecBole searches this package first. The search then never imports its sequential models,
    # which would turn on anomaly detection and make training several times as slow.
    path = f"recbole.model.general_recommender.{_NAME.lower()}"
    sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
    setattr(sys.modules[path], _NAME, DIEN)
    setattr(recbole.data.dataset, f"{_NAME}Dataset", recbole.data.dataset.DIENDataset)
    Config._load_internal_config_dict = _load_our_defaults


def _load_our_defaults(config: Config, name: str, model_class: type, dataset: str) -> None:
    is_ours = issubclass(model_class, DIEN)
    _load_defaults(config, "DIEN" if is_ours else name, model_class, dataset)
    if is_ours and "CUDA_VISIBLE_DEVICES" in os.environ:
        # RecBole sets that variable to gpu_id, and its default of 0 may be somebody else's card.
        config.internal_config_dict["gpu_id"] = os.environ["CUDA_VISIBLE_DEVICES"]
