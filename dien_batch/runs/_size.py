"""The largest model that can be exported."""

import torch

from dien_batch._errors import DienError
from dien_batch.model import DIEN

# A protobuf message holds 2 GiB, and all but the embeddings is small.
_MAX_EMBEDDING_BYTES = 2_000_000_000


@torch.no_grad()
def require_exportable_size(model: DIEN, dtype: torch.dtype = torch.float32) -> None:
    """For a model on the CPU. The graph holds one vector for each item, with its features in it."""
    with torch.random.fork_rng(devices=[]):  # in training, dropout draws random numbers
        floats = len(model.items.get_buffer("codes")) * model.items(torch.tensor([0])).numel()
    others = [model.profile, model.context, model.events or torch.nn.Module()]
    floats += sum(table.numel() for module in others for table in module.parameters())
    if (size := dtype.itemsize * floats) > _MAX_EMBEDDING_BYTES:
        raise DienError(
            f"The embeddings take {size / 1e9:.1f} GB, and an ONNX file holds 2. "
            "Train with a higher min_count, fewer items or a smaller embedding_size."
        )
