"""Starting from an earlier run's weights, in a model whose vocabularies have grown."""

import torch

from dien_batch._errors import DienError
from dien_batch.model import DIEN
from dien_batch.runs import Run
from dien_batch.tables import UNKNOWN
from dien_batch.training.data._dataset import Dataset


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
    if earlier.encoders.task != data.encoders.task:
        # The two networks have only these embeddings in common.
        shared = "items.", "profile.", "context."
        weights = own | {name: x for name, x in weights.items() if name.startswith(shared)}
    # The blend is fitted anew, and a new value of an event feature may give it one more signal.
    weights |= {name: x for name, x in own.items() if name.startswith("blend.")}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        before, now = earlier.config.model.model_dump(), model.config.model_dump()
        changed = ", ".join(key for key in now if now[key] != before[key])
        raise DienError(
            f"The run given as --init has a network of another shape: it differs in {changed}. "
            "Leave --preset and those settings out, or train without --init."
        ) from error
