"""Starting from an earlier run's weights, in a model whose vocabularies have grown."""

import torch
from torch import Tensor

from dien_batch._errors import DienError
from dien_batch.model import DIEN
from dien_batch.runs import Run
from dien_batch.tables import UNKNOWN, Encoders
from dien_batch.training.data._dataset import Dataset

_READ_SIGNALS = "standardize.", "head.normalize.", "head.layers.0."


def copy_weights(earlier: Run, model: DIEN, data: Dataset) -> None:
    weights = earlier.model.state_dict()
    groups = {
        "items.fields": (earlier.catalog.fields, data.catalog.fields),
        "profile": (earlier.encoders.profile, data.encoders.profile),
        "context": (earlier.encoders.context, data.encoders.context),
        "events": (earlier.encoders.event, data.encoders.event),
    }
    for group, (old_fields, fields) in groups.items():
        for number, (old, grown) in enumerate(zip(old_fields, fields, strict=True)):
            if old.spec.kind == "vector":
                continue
            name = f"{group}.tables.{number}.weight"
            # A new id starts as the unknown one, which is how the earlier model saw it.
            table = weights[name][UNKNOWN].repeat(grown.size, 1)
            table[torch.from_numpy(old.translation_to(grown))] = weights[name]
            weights[name] = table
    own = model.state_dict()
    if earlier.encoders.spec.task != data.encoders.spec.task:
        # The two networks have only these embeddings in common.
        shared = "items.", "profile.", "context."
        weights = own | {name: x for name, x in weights.items() if name.startswith(shared)}
    rankers = [
        (list(x.spec.signals.items()), x.spec.ranker_width)
        for x in (earlier.encoders, data.encoders)
    ]
    if rankers[0] != rankers[1]:  # as when a new value of an event feature gives one more signal
        weights = {name: x for name, x in weights.items() if not name.startswith("ranker.")}
        weights |= {name: x for name, x in own.items() if name.startswith("ranker.")}
    try:
        if earlier.encoders.spec.task == data.encoders.spec.task == "click":
            weights |= _with_new_actions(weights, own, earlier.encoders, data.encoders)
        model.load_state_dict(weights)
    except RuntimeError as error:
        before, now = earlier.config.model.model_dump(), model.config.model_dump()
        changed = ", ".join(key for key in now if now[key] != before[key])
        raise DienError(
            f"The run given as --init has a network of another shape: it differs in {changed}. "
            "Leave --preset and those settings out, or train without --init."
        ) from error


def _with_new_actions(
    weights: dict[str, Tensor], own: dict[str, Tensor], before: Encoders, now: Encoders
) -> dict[str, Tensor]:
    """The weights that grow with the actions. The new signals start with no say in a score."""
    added = len(now.spec.actions) - len(before.spec.actions)
    if not (added > 0 and before.spec.signals):
        return {}
    # A signal that counts actions is groups of columns, each of which ends with the actions.
    is_old: list[bool] = []
    for name, width in now.spec.signals.items():
        groups = (width - before.spec.signals.get(name, 0)) // added
        size = width // max(groups, 1)
        is_old += [not groups or column % size < size - added for column in range(width)]
    grown = {}
    for name in weights.keys() & own.keys():
        old, new = weights[name], own[name].clone()
        if name.startswith("head.output."):
            new[:-added] = old
        elif name.startswith(_READ_SIGNALS) and old.shape != new.shape:
            if new.ndim == 2:
                new.zero_()
            new[..., [True] * (new.shape[-1] - len(is_old)) + is_old] = old
        else:
            continue
        grown[name] = new
    return grown
