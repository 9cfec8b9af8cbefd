"""Starting from an earlier run's weights, in a model whose vocabularies may have grown."""

import torch
from torch import Tensor

from dien_batch._errors import DienError
from dien_batch.model import DIEN
from dien_batch.runs import Run
from dien_batch.tables import UNKNOWN, FeatureSpec
from dien_batch.training.data._dataset import Dataset

_LAYERS_THAT_READ_SIGNALS = "standardize.", "head.normalize.", "head.layers.0."


def copy_weights(earlier: Run, model: DIEN, data: Dataset) -> None:
    """Load into `model` those of the earlier run's weights that it can use."""
    weights, fresh = earlier.model.state_dict(), model.state_dict()
    before, now = earlier.encoders.spec, data.encoders.spec
    groups = {
        "items.fields": (earlier.catalog.fields, data.catalog.fields),
        "profile": (earlier.encoders.profile, data.encoders.profile),
        "context": (earlier.encoders.context, data.encoders.context),
        "events": (earlier.encoders.event, data.encoders.event),
    }
    for group, (old_fields, fields) in groups.items():
        for number, (old, grown) in enumerate(zip(old_fields, fields, strict=True)):
            if old.spec.kind != "vector":
                name = f"{group}.tables.{number}.weight"
                # A new id starts as the unknown one, which is how the earlier model saw it.
                table = weights[name][UNKNOWN].repeat(grown.size, 1)
                table[torch.from_numpy(old.translation_to(grown))] = weights[name]
                weights[name] = table
    if before.task != now.task:  # the two networks have only these embeddings in common
        shared = "items.", "profile.", "context."
        weights = fresh | {name: x for name, x in weights.items() if name.startswith(shared)}
    # The ranker starts anew if its inputs change, as when an event feature gets a new value.
    if [*before.signals.items(), before.ranker_width] != [*now.signals.items(), now.ranker_width]:
        weights = {name: x for name, x in weights.items() if not name.startswith("ranker.")}
        weights |= {name: x for name, x in fresh.items() if name.startswith("ranker.")}
    try:
        if before.task == now.task == "click":
            weights |= _with_new_actions(weights, fresh, before, now)
        model.load_state_dict(weights)
    except RuntimeError as error:
        changed = [key for key, x in model.config if x != getattr(earlier.config.model, key)]
        raise DienError(
            "The run given as --init has a network of another shape: it differs in "
            f"{', '.join(changed)}. Leave --preset and those settings out, or train without --init."
        ) from error


def _with_new_actions(
    weights: dict[str, Tensor], fresh: dict[str, Tensor], before: FeatureSpec, now: FeatureSpec
) -> dict[str, Tensor]:
    """The weights whose shapes grow with new actions. New signal columns get zero weights."""
    added = len(now.actions) - len(before.actions)
    if not (added > 0 and before.signals):
        return {}
    # A signal that counts actions has groups of columns, each ending with a column per action.
    is_old: list[bool] = []
    for name, width in now.signals.items():
        groups = (width - before.signals.get(name, 0)) // added
        size = width // max(groups, 1)
        is_old += [not groups or column % size < size - added for column in range(width)]
    grown = {}
    for name in weights.keys() & fresh.keys():
        old, new = weights[name], fresh[name]
        if name.startswith("head.output."):
            grown[name] = torch.cat([old, new[-added:]])
        elif name.startswith(_LAYERS_THAT_READ_SIGNALS) and old.shape != new.shape:
            grown[name] = torch.zeros_like(new) if new.ndim == 2 else new.clone()
            grown[name][..., [True] * (new.shape[-1] - len(is_old)) + is_old] = old
    return grown
