"""Building the network of a run, which may be a user's subclass of `DIEN`."""

import runpy

import torch

from dien_batch._config import ModelConfig
from dien_batch._errors import DienError
from dien_batch.model import DIEN, ClickDIEN, ItemEmbedding, NextItemDIEN, Sizes
from dien_batch.tables import Catalog, Encoders

Network = type[DIEN] | str
"""A subclass, or where it is, as in `my_model.py:MyDIEN`."""


def find_network(given: Network | None) -> type[DIEN]:
    """The class that the user names. No stored file ever decides what is imported."""
    found: object = DIEN if given is None else given
    if isinstance(given, str):
        file, _, name = given.rpartition(":")
        if not file.endswith(".py"):
            raise DienError(f"Write --network as FILE.py:CLASS, and not as {given!r}.")
        if (found := runpy.run_path(file).get(name)) is None:
            raise DienError(f"{file} has no class {name}. Check --network.")
    if not (isinstance(found, type) and issubclass(found, DIEN)):
        kind = "an instance" if isinstance(found, DIEN) else repr(found)
        raise DienError(f"The network must be a subclass of dien_batch.nn.DIEN, and is {kind}.")
    for method in ("forward", "encode", "logits"):
        if getattr(found, method) is not getattr(DIEN, method):
            raise DienError(
                f"{found.__name__} overrides `{method}`, which training and scoring do not both "
                "call. Change its layers, or override `evolve` or `relate`."
            )
    return found


def build_model(
    config: ModelConfig, catalog: Catalog, encoders: Encoders, network: type[DIEN] = DIEN
) -> DIEN:
    """An untrained model for the encoders' task."""
    spec = encoders.spec
    sizes = Sizes(
        item_codes=[torch.from_numpy(codes) for codes in catalog.codes],
        items=[field.size for field in catalog.fields],
        profile=[field.size for field in encoders.profile],
        profile_slots=[field.spec.slots for field in encoders.profile],
        context=[field.size for field in encoders.context],
        events=[field.size for field in encoders.event],
        item_vectors={i: torch.from_numpy(vectors) for i, vectors in catalog.vectors.items()},
        gaps=spec.timing.gap_size if spec.timing else 0,
        ages=spec.timing.age_size if spec.timing else 0,
        signals=spec.signal_columns,
        labels=len(spec.labels) or 1,
        actions=len(spec.actions),
        basket_size=spec.basket_size,
        ranker_width=spec.ranker_width,
        has_comeback=spec.legacy.has_comeback,
    )
    task: type[DIEN] = {"click": ClickDIEN, "next_item": NextItemDIEN}[spec.task]
    if network is DIEN:
        return task(sizes, **dict(config))
    # A class that inherits from both gets the user's layers and the task's last steps.
    model = type(network.__name__, (task, network), {})(sizes, **dict(config))
    if model.config != config or type(model.items) is not ItemEmbedding:
        raise DienError(
            f"{network.__name__} must hand its arguments to DIEN as they are, and keep `items`. "
            "Give any settings under [model] in the config."
        )
    return model
